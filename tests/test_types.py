import pytest


@pytest.mark.slow
def test_a_checker_follows_a_state_through_observe_and_value_and_grad():
    api = pytest.importorskip("mypy.api")
    program = """if True:
        import alx
        from typing import assert_type
        dual = alx.at_most(1.0)
        assert_type(alx.observe(dual, 0.5)[0], alx.DualState)
        assert_type(alx.observe({"a": dual}, {"a": 0.5})[0], dict[str, alx.DualState])
        assert_type(alx.value_and_grad(lambda w: (w, w))(1.0, dual)[2], alx.DualState)
    """
    report, _, status = api.run(["--config-file=", "--follow-imports=silent", "-c", program])
    assert status == 0, report
