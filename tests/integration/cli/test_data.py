from helpers import run_cli_process, write_dataset_file, write_separable_source


def test_inspect_escapes_name_that_stdout_cannot_encode(monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    process = run_cli_process("data", "inspect", write_dataset_file(write_separable_source("Köln", range(3))))
    assert process.returncode == 0
    assert "K\\xf6ln" in process.stdout
