"""What the commands print and the report holds. tests/runs/test_secrets.py has whole runs."""

import subprocess
import sys

import pytest

from jaxrl_llm import cli
from tests import tiny
from tests.report.runs import embedded, write_run

SAME = None


@pytest.mark.parametrize(
    ("key", "value", "recorded"),
    [
        ("data.train", "https://h/a.csv?X-Amz-Signature=a%2Fb&x=1#y", "https://h/a.csv?***"),
        ("data.train", "a=https://h/a?columns=x,y&t=1,b=http://h/b?bare", "a=https://h/a?***,b=http://h/b?***"),
        ("data.train", "rows.csv,https://me:p@ss@h:80/a,https://token@h", "rows.csv,https://***@h:80/a,https://***@h"),
        ("data.train", "s3://id:a/b+c@bucket/a,az://box/a?sv=1&sig=2", "s3://***@bucket/a,az://box/a?***"),
        ("data.train", "gs://b/part-?.csv,abfs://box@account/a,hf://datasets/a/b@main/c,http://h:80/a@b", SAME),
        ("reward.functions", "http://a/r?k=1|http://b/r?k=2,gsm8k", "http://a/r?***|http://b/r?***,gsm8k"),
        ("judge.url", "https://h/v1?api-version=1&api-key=2", "https://h/v1?***"),
        ("rollout.server_flags", "--api-key a --seed 1 --hf-token='b'", "--api-key *** --seed 1 --hf-token='***'"),
        (
            "env.arguments",
            '{"u":"http://h?k=1","my_api_key": "a","n":2}',
            '{"u":"http://h?***","my_api_key": "***","n":2}',
        ),
        ("reward.functions", "https://h/r?tasks=a,b&key=1,gsm8k", "https://h/r?***,gsm8k"),
        ("rollout.server_flags", "--api-key a b --api-key 'c' 'd' -tp 2", "--api-key *** --api-key '***' -tp 2"),
        *(
            ("env.arguments", f'{{"a": {{"{name}": "Bearer b"}}}}', f'{{"a": {{"{name}": "***"}}}}')
            for name in ("secret_key", "aws_secret_access_key", "github_token", "Authorization", "accessKey")
        ),
        ("env.arguments", '{"eos_token": "a", "monkey": "b", "max_tokens": "3"}', SAME),
        ("data.system_prompt", "Cite pages as https://h/page?id=1.", SAME),
    ],
)
def test_a_report_leaves_out_the_secrets_that_a_runs_config_holds(tmp_path, key, value, recorded):
    section, name = key.split(".")
    run = write_run(tmp_path / "run", **{section: {name: value}})
    assert cli.main(["report", str(run)]) == 0
    assert embedded(run / "report.html")[0]["config"][key] == (recorded or value)


def test_an_error_shows_control_characters_and_no_secret(capsys, monkeypatch):
    assert cli.main(["report", "a\x1b[2J\r\x9b\u202eé/https://h/b?sig=s3cret"]) == 2
    assert r"error: a\x1b[2J\r\x9b\u202eé/" in capsys.readouterr().err
    assert cli.main(["train", "--config=grpo", "--config.steps=https://h/b?sig=s3cret"]) == 2
    assert "'https://h/b?***'." in capsys.readouterr().err
    monkeypatch.setenv("JUDGE_API_KEY", "the-judges-s3cret")
    assert cli.main(["train", "--config=grpo", "--config.steps=No /score?key=s3cret for the-judges-s3cret"]) == 2
    assert "'No /score?*** for ***'." in capsys.readouterr().err


@pytest.mark.parametrize(
    "launcher",
    [
        "tpu.py --name=a --zone=z --accelerator-type=t --runtime-version=v",
        pytest.param("slurm.py", marks=pytest.mark.wide),
        pytest.param("local_hosts.py 1", marks=pytest.mark.wide),
    ],
)
def test_a_dry_run_keeps_a_command_on_its_line_and_shows_no_secret(launcher):
    script, *options = launcher.split()
    prompt = "--config.data.system_prompt=it's\necho \\n \x1b[2J é"
    flags = ["--config=grpo", "--config.workdir=gs://b/r", "--config.data.train=https://h/a?sig=s3cret", prompt]
    done = tiny.run([sys.executable, tiny.ROOT / "launch" / script, *options, "--dry-run", *flags])
    assert done.returncode == 0 and "s3cret" not in done.stdout and "\x1b" not in done.stdout, done
    [line] = [line for line in done.stdout.splitlines() if "jaxrl_llm.train" in line]
    words = line.partition("jaxrl_llm.train")[2]
    read = subprocess.check_output(["bash", "-c", f"printf '%s|' {words}"], text=True)
    assert read.endswith(f"|--config.data.train=https://h/a?***|{prompt}|")
