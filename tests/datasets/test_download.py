import hashlib
import io
import tarfile
import zipfile
from pathlib import Path

import pytest

from rslossbench import UserError
from rslossbench.datasets.download import Download, ensure_downloaded

ROOT = Path("data/dataset")


def write_archive(path, member_names):
    """Write an archive, and return its checksum. A tar archive also gets a symbolic link, and owner-only files."""
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w") as zip_file:
            for name in member_names:
                zip_file.writestr(name, name)
    else:
        with tarfile.open(path, "w:gz") as tar_file:
            link = tarfile.TarInfo("link")
            link.type, link.linkname = tarfile.SYMTYPE, "../.."
            tar_file.addfile(link)
            for name in member_names:
                member = tarfile.TarInfo(name)
                member.size, member.mode = len(name), 0o600
                tar_file.addfile(member, io.BytesIO(name.encode()))
    return f"md5:{hashlib.md5(path.read_bytes()).hexdigest()}"


def serve_archive(server, name, *member_names):
    return Download(name, f"{server.url}/{name}", write_archive(server.directory / name, member_names))


def list_files():
    return {path.relative_to(ROOT).as_posix() for path in ROOT.rglob("*") if not path.is_dir() or path.is_symlink()}


def test_download_merges_archives_without_overwriting_files(server, capsys):
    (ROOT / "d").mkdir(parents=True)
    (ROOT / "d/a").write_text("existing")
    downloads = [serve_archive(server, "1.zip", "d/a", "d/b"), serve_archive(server, "2.tar.gz", "d/c")]
    ensure_downloaded(ROOT, (ROOT / "d/c").exists, downloads)
    assert list_files() == {"d/a", "d/b", "d/c"}
    assert (ROOT / "d/a").read_text() == "existing"
    assert "100%" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["a.zip", "a.tar.gz"])
def test_download_normalizes_separators_and_permissions(server, name):
    ensure_downloaded(ROOT, (ROOT / "d").exists, [serve_archive(server, name, "d\\a")])
    assert list_files() == {"d/a"}
    Path("reference").touch()
    assert (ROOT / "d/a").stat().st_mode == Path("reference").stat().st_mode


@pytest.mark.parametrize("name", ["a.zip", "a.tar.gz"])
@pytest.mark.parametrize("member_name", ["../../../outside", "..\\outside", "{}/outside"])
def test_download_rejects_member_outside_output_directory(server, tmp_path, name, member_name):
    with pytest.raises(UserError, match="outside the output directory"):
        ensure_downloaded(ROOT, lambda: False, [serve_archive(server, name, "valid", member_name.format(tmp_path))])
    assert not list_files()
    assert not list(tmp_path.rglob("*outside"))


def test_download_with_one_checksum_mismatch_installs_no_files(server):
    downloads = [serve_archive(server, "1.zip", "a"), serve_archive(server, "2.zip", "b")]
    write_archive(server.directory / "2.zip", ["other"])
    with pytest.raises(UserError, match=r"2\.zip does not match its published checksum"):
        ensure_downloaded(ROOT, lambda: False, downloads)
    assert list_files() == {".download/1.zip"}


def test_download_offline_extracts_and_preserves_local_archive():
    ROOT.mkdir(parents=True)
    with pytest.raises(UserError, match=r"Download a\.zip from REGISTRATION_URL"):
        ensure_downloaded(ROOT, (ROOT / "a").exists, [Download("a.zip")], "REGISTRATION_URL")
    ensure_downloaded(ROOT, (ROOT / "a").exists, [Download("a.zip", checksum=write_archive(ROOT / "a.zip", ["a"]))])
    assert list_files() == {"a", "a.zip"}


def test_download_resumes_interrupted_move(server, monkeypatch):
    rename = Path.rename

    def interrupt_after_first_file(path, target):
        if any(ROOT.glob("[ab]")):
            raise KeyboardInterrupt
        return rename(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", interrupt_after_first_file)
        with pytest.raises(KeyboardInterrupt):
            ensure_downloaded(ROOT, lambda: False, [serve_archive(server, "1.zip", "a", "b")])
    ensure_downloaded(ROOT, lambda: any(ROOT.glob("[ab]")), [])
    assert list_files() == {"a", "b"}
