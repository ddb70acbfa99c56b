#!/usr/bin/env bash
# What tpu.py runs on each worker: install EXTRAS | run POINT ATTEMPT | stop
set -euo pipefail
cd "$(dirname "$0")/../.." # holds code/, runs/ and secrets from the bundle

stop() {
  local attempt pid
  for attempt in attempts/*; do
    [[ -f $attempt/pid ]] || continue
    pid=$(<"$attempt/pid")
    # The lock is held while the attempt lives, so a number that has been reused is never signalled.
    flock --nonblock "$attempt/lock" true || kill -TERM -- "-$pid" || true
    flock --timeout 1500 "$attempt/lock" true || kill -KILL -- "-$pid" || true
  done
}

install() {
  export PATH=$PATH:$HOME/.local/bin
  command -v uv >/dev/null || PIP_BREAK_SYSTEM_PACKAGES=1 python3 -m pip install --quiet --user uv
  [[ -d venv ]] || uv venv --quiet --python '>=3.11' venv # TPU images can have an older Python
  uv pip install --quiet --python venv/bin/python --editable "./code[$1]"
}

# The trainer outlives the connection. gcloud repeats a command whose connection drops, which then only watches.
run() {
  local attempt=attempts/$2
  if [[ ! -d $attempt ]]; then
    mkdir -p "$attempt"
    touch "$attempt/log"
    (
      flock 9
      setsid bash code/launch/tpu_worker.sh train "$1" "$attempt" </dev/null &>>"$attempt/log" &
      echo $! >"$attempt/pid"
    ) 9>"$attempt/lock"
  fi
  tail --follow --sleep-interval=0.2 --pid="$(<"$attempt/pid")" "$attempt/log" --lines=1000
  [[ -s $attempt/status ]] && exit "$(<"$attempt/status")"
  exit 1
}

train() {
  local python=$PWD/venv/bin/python words variable status=0
  trap : TERM # is for the trainer, whose status is still wanted
  mapfile -d '' words <"runs/$1"
  while IFS= read -r -d '' variable; do export "${variable?}"; done <secrets
  (cd code && PYTHONUNBUFFERED=1 exec "$python" "${words[@]}") || status=$?
  echo "$status" >"$2/status"
}

"$@"
