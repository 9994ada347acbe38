"""How LanguageModel finds a decoder, reads the files beside it, and explains what is wrong."""

import json
import shutil

import decoders
import numpy as np
import pytest
from decoders import bigrams, save
from graphs import build, node
from samples import mlp_proto

import wgpu_runtime as wr
from wgpu_runtime.text.chat_template import render

HELLO = [{"role": "user", "content": "w9"}]


def saying(token):
    return bigrams(np.eye(40)[[token] * 40])


def first_word(source, prompt="w5", **options):
    return next(wr.LanguageModel(source, **options).generate(prompt)).strip()


@pytest.fixture
def repository(tmp_path):
    variants = {"model": 10, "model_q4": 11, "model_q4f16": 12, "decoder_with_past_model": 13}
    files = {f"onnx/{name}.onnx": saying(token) for name, token in variants.items()}
    return save(tmp_path / "remote", None, files)


def test_a_variant_is_chosen_by_name_or_by_its_file(repository):
    assert first_word(repository) == first_word(repository / "onnx") == "w10"
    assert first_word(repository, variant="q4") == "w11"
    assert first_word(repository / "onnx/model_q4f16.onnx") == "w12"
    with pytest.raises(wr.InputError, match=r"mean 'q4'\? Choose one of: default, q4, q4f16\."):
        wr.LanguageModel(repository, variant="q4f")


def test_the_builders_variants_are_folders(tmp_path):
    for token, name in enumerate(["cpu/int4", "gpu/fp16"], 10):
        save(tmp_path / name, saying(token))
    assert first_word(tmp_path, variant="gpu/fp16") == first_word(tmp_path / "gpu") == "w11"
    with pytest.raises(wr.InputError, match=r"several variants.*cpu/int4, gpu/fp16"):
        wr.LanguageModel(tmp_path)


def test_the_hub_is_asked_for_one_variant_and_serves_offline_after(
    repository, tmp_path, monkeypatch
):
    cache = tmp_path / "hub/models--owner--name"
    snapshot, asked = cache / "snapshots" / ("0" * 40), set()
    (snapshot / "onnx").mkdir(parents=True)
    (cache / "refs").mkdir()
    (cache / "refs/v1").write_text(snapshot.name)
    files = [x.relative_to(repository).as_posix() for x in repository.rglob("*.*")]

    def download(name, file, repo_type, revision):
        assert (name, repo_type, revision) == ("owner/name", "model", "v1")
        asked.add(file)
        return shutil.copy(repository / file, snapshot / file)

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache.parent))
    with monkeypatch.context() as online:
        online.setattr("huggingface_hub.hf_hub_download", download)
        online.setattr("huggingface_hub.list_repo_files", lambda *_, **__: files)
        assert first_word("hf://owner/name@v1", HELLO, variant="q4") == "w11"
    assert [file for file in asked if "onnx" in file] == ["onnx/model_q4.onnx"]
    assert first_word("hf://owner/name@v1", HELLO, variant="q4") == "w11"
    with pytest.raises(wr.ModelError, match="files of owner/other could not be listed"):
        wr.LanguageModel("hf://owner/other")


def test_a_repository_without_onnx_gets_its_export_command(monkeypatch):
    monkeypatch.setattr("huggingface_hub.list_repo_files", lambda *_, **__: ["model.safetensors"])
    with pytest.raises(wr.ModelError) as caught:
        wr.LanguageModel("hf://owner/name")
    command = (
        "optimum-cli export onnx --model owner/name --task text-generation-with-past name-onnx"
    )
    assert str(caught.value).splitlines()[-1].strip() == command


NO_CACHE = build(
    [node("Identity", "input_ids", "logits")], {"input_ids": np.array([[1]])}, "logits"
)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"model.onnx": None}, "optimum-cli export onnx --model"),
        ({"model.onnx": mlp_proto()}, "no output 'logits'"),
        ({"model.onnx": NO_CACHE}, "takes no cache"),
        ({"model.onnx": decoders.optimum(embeds=False)}, "has the inputs inputs_embeds"),
        ({"model.onnx": decoders.genai(), "config.json": None}, "several open axes"),
        ({"tokenizer.json": None}, "no tokenizer.json"),
        ({"tokenizer.json": "{"}, "tokenizer.json of .* cannot be read"),
        ({"config.json": '{"a": 1,}'}, "config.json of .* line 1 column"),
        ({"config.json": []}, "no JSON object"),
        ({"generation_config.json": {"eos_token_id": "2"}}, "eos_token_id is '2'"),
        ({"chat_template.jinja": None}, "no chat template"),
        ({"chat_template.jinja": "{% if %}"}, "TemplateSyntaxError"),
        ({"chat_template.jinja": "{{ messages.__class__.__name__ }}"}, "SecurityError"),
        ({"chat_template.jinja": "{{ messages.pop() }}"}, "SecurityError"),
        ({"chat_template.jinja": "{{ raise_exception('Be brief') }}"}, "refuses.*Be brief"),
    ],
)
def test_what_is_wrong_with_a_folder_is_named(tmp_path, files, message):
    with pytest.raises(wr.Error, match=message):
        first_word(save(tmp_path, saying(10), files), HELLO)


def test_a_tokenizers_release_with_another_api_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("tokenizers.__version__", "1.0.1")
    with pytest.raises(wr.ModelError, match=r"tokenizers 0\.x, not 1\.0\.1.*pip install"):
        wr.LanguageModel(save(tmp_path, saying(10)))


def test_a_folder_that_does_not_exist(tmp_path):
    with pytest.raises(wr.ModelError, match=r"does not exist.*hf://"):
        wr.LanguageModel(tmp_path / "absent")


@pytest.mark.parametrize("template", ["w20", [{"name": "default", "template": "w20"}]])
def test_a_template_in_a_tokenizer_config_that_windows_saved(tmp_path, template):
    config = "\ufeff" + json.dumps({"chat_template": template}, indent=1).replace("\n", "\r\n")
    save(
        tmp_path,
        bigrams(np.eye(40)),
        {"chat_template.jinja": None, "tokenizer_config.json": config},
    )
    assert first_word(tmp_path, HELLO) == "w20"


def test_templates_have_the_dialect_of_transformers():
    template = """\
    {% for message in messages %}
        {% if loop.index > 1 %}{% break %}{% endif %}
{% generation %}{{ message | tojson }}{% endgeneration %}
    {% endfor %}
{{ eos_token }}{{ strftime_now("%%") }}"""
    messages = [{"role": "user", "content": "<é> {{ 1 }}"}, *HELLO]
    rendered = render(template, messages, {"eos_token": "</s>"})
    assert rendered == '{"role": "user", "content": "<é> {{ 1 }}"}</s>%'
