import shutil

from PIL import Image

from tests.clip.test_llava import build_llava
from tests.manual import run_examples


def test_the_examples_run(clip, fitted, tmp_path, monkeypatch):
    for name in ("robust", "robust-l14"):
        shutil.copytree(fitted(), tmp_path / "runs" / name)
    Image.new("RGB", (50, 40)).save(tmp_path / "photo.jpg")
    download = "transformers.LlavaForConditionalGeneration.from_pretrained"
    monkeypatch.setattr(download, lambda name: build_llava(clip))
    monkeypatch.chdir(tmp_path)
    assert run_examples("docs/clip.md")["similarity"].shape == (1, 2)
