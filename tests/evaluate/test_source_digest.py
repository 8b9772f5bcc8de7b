from qbisect.evaluate.executor import source_digest


def test_a_change_of_code_in_a_subfolder_invalidates_the_cache(tmp_path):
    module = tmp_path / "targets" / "horizon" / "rules.py"
    module.parent.mkdir(parents=True)
    module.write_text("COST = 1")
    before = source_digest([tmp_path])
    module.write_text("COST = 2")
    assert source_digest([tmp_path]) != before
