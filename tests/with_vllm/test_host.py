"""`rlhf host` with real vLLM."""

from host_kit import Host, check_both_clients, check_sampling, save_scripted_model
from workspace_kit import leftovers


def test_vllm_answers_both_clients_on_loopback_and_ends_with_a_killed_host(tmp_path):
    save_scripted_model(tmp_path / "mine")
    host = Host(tmp_path, "mine", "--set", "precision=fp32")
    assert "Serving mine, with vLLM on the CPU" in host.output
    check_both_clients(host)
    check_sampling(host)
    assert host.addresses() == {"127.0.0.1"}

    host.process.kill()
    assert not leftovers(tmp_path)
