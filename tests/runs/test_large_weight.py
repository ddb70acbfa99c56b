from tests import large


def test_a_weight_of_over_256_mib_is_saved_resumed_and_exported(tmp_path):
    large.check_saves_resumes_and_exports(tmp_path, 2**28)
