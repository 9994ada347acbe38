"""LanguageModel's tokens, against ONNX Runtime reading each whole text with no cache."""

import collections
import itertools

import decoders
import numpy as np
import pytest
from decoders import WORDS, bigrams, greedy, save
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from tokenizers import decoders as text_decoders

import wgpu_runtime as wr
from wgpu_runtime.text.decoder import CHUNK

SHORT = "w7 w30 w12"
LONG = " ".join(np.random.default_rng(0).choice(WORDS[5:], CHUNK + 9))


def words(model, prompt, count=None, **options):
    return "".join(model.generate(prompt, max_new_tokens=count, **options)).split()


@pytest.fixture
def fed(monkeypatch):
    """How many tokens each run of a decoder is given."""
    counts, execute = [], wr.Worker.execute

    def counting(worker, inputs):
        if "input_ids" in inputs:
            counts.append(inputs["input_ids"].size)
        execute(worker, inputs)

    monkeypatch.setattr(wr.Worker, "execute", counting)
    return counts


@pytest.fixture(scope="module")
def model(tmp_path_factory, software_device):
    folder = save(tmp_path_factory.mktemp("optimum"), decoders.optimum())
    with wr.LanguageModel(folder, device=software_device) as opened:
        yield opened


def expected(prompt, count):
    return greedy(decoders.optimum(), prompt, count)


def test_a_long_prompt_goes_in_chunks_and_then_a_token_at_a_time(model, fed):
    assert words(model, LONG, 8) == expected(LONG, 8)
    assert fed == [CHUNK, 9, *[1] * 7]
    assert len(set(expected(LONG, 8))) > 3


def test_the_builders_form_with_a_recurrent_state_and_a_sliding_window(tmp_path, software_device):
    config = {"model": {"context_length": 400, "decoder": {"head_size": decoders.SIZE}}}
    proto = decoders.genai(local_window_size=5, sliding_window_cache=1)
    save(tmp_path, proto, {"config.json": None, "genai_config.json": config})
    with wr.LanguageModel(tmp_path, device=software_device) as model:
        assert model.context_length == 400
        for prompt in (LONG, SHORT):
            assert words(model, prompt, 6) == greedy(decoders.genai(local_window_size=5), prompt, 6)


def test_a_merged_decoder_gets_several_tokens_only_without_a_cache(tmp_path, software_device, fed):
    save(tmp_path, None, {"decoder_model_merged.onnx": decoders.merged()})
    with wr.LanguageModel(tmp_path, device=software_device) as model:
        reply = words(model, LONG, 3)
        assert reply == expected(LONG, 3)
        more = " ".join([LONG, *reply, SHORT])
        assert words(model, more, 2) == expected(more, 2)
    assert fed == [CHUNK + 9, 1, 1, CHUNK + 15, 1]


def test_an_embedding_in_a_file_of_its_own(tmp_path, software_device):
    parts = {"decoder_model_merged": decoders.optimum(False), "embed_tokens": decoders.embedding()}
    save(tmp_path, None, {f"onnx/{name}_q4.onnx": proto for name, proto in parts.items()})
    with wr.LanguageModel(tmp_path, device=software_device) as model:
        assert words(model, SHORT, 6) == expected(SHORT, 6)


def test_longrope_reads_the_text_again_when_it_outgrows_the_short_context(tmp_path, fed):
    config = {"config.json": {"original_max_position_embeddings": 4}}
    words(wr.LanguageModel(save(tmp_path, bigrams(np.eye(40)), config)), SHORT, 4)
    assert fed == [3, 1, 5, 1]


def test_the_next_turn_feeds_only_its_new_tokens(model, fed):
    messages = [{"role": "user", "content": SHORT}]
    reply = " ".join(words(model, messages, 4))
    start = f"<s> user {SHORT} </s> assistant"
    assert reply.split() == expected(start, 4)
    messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": "w9"}]
    assert words(model, messages, 2) == expected(f"{start} {reply} </s> user w9 </s> assistant", 2)
    assert fed == [7, 1, 1, 1, 6, 1]


def test_replies_may_take_turns(model):
    prompts = SHORT, "w8 w8"
    pairs = zip(*(model.generate(x, max_new_tokens=3) for x in prompts), strict=True)
    replies = ["".join(pieces).split() for pieces in zip(*pairs, strict=True)]
    assert replies == [expected(x, 3) for x in prompts]


def test_ctrl_c_after_the_cache_has_moved_on_spoils_no_later_reply(model, monkeypatch):
    reply = model.generate(SHORT)
    text = SHORT + next(reply)

    def interrupt(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(wr.Worker, "peek_output", interrupt)
        next(reply)
    assert words(model, text, 5) == expected(text, 5)


def test_only_the_token_is_read_back_and_nothing_new_is_compiled(
    model, software_device, monkeypatch
):
    reply, sizes, numpy = (
        model.generate(SHORT, temperature=1, top_p=0.9, seed=0),
        [],
        wr.Tensor.numpy,
    )
    monkeypatch.setattr(wr.Tensor, "numpy", lambda x: sizes.append(x.size) or numpy(x))
    list(itertools.islice(reply, 4))
    before = software_device._gpu.pipelines.pipelines_created
    list(itertools.islice(reply, 16))
    assert software_device._gpu.pipelines.pipelines_created == before
    assert sizes == [1] * 20


def test_no_progress_bar_writes_over_a_reply_that_has_begun(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("wgpu_runtime.runtime.progress._QUIET_SECONDS", 0)
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    monkeypatch.delenv("WGPU_RUNTIME_PROGRESS", raising=False)
    reply = wr.LanguageModel(save(tmp_path, bigrams(np.eye(40)))).generate(SHORT)
    next(reply)
    assert "Compiling" in capsys.readouterr().err
    next(reply)
    assert not capsys.readouterr().err


def test_the_head_runs_for_the_last_position_alone(tmp_path, software_device):
    proto, vocabulary = decoders.optimum(), 1 << 13
    for weight in proto.graph.initializer:
        if weight.name in ("head", "bias"):
            weight.dims[-1] = vocabulary
            weight.raw_data = bytes(4 * np.prod(weight.dims))
    with wr.LanguageModel(save(tmp_path, proto), device=software_device) as model:
        words(model, " ".join(LONG.split()[:CHUNK]), 1)
        assert 0 < model.stats.peak_bytes < CHUNK * vocabulary * 4 / 2


def test_the_context_length_is_kept(tmp_path):
    config = {"config.json": {"n_positions": 4}}
    model = wr.LanguageModel(save(tmp_path, bigrams(np.eye(40)), config))
    with pytest.raises(wr.InputError, match=r"has 6 tokens.*holds 4"):
        model.generate(f"{SHORT} {SHORT}")
    with pytest.warns(UserWarning, match="context of 4 tokens is full"):
        assert words(model, SHORT) == ["w12"] * 2
    assert words(model, SHORT, 0) == []


@pytest.mark.parametrize(
    "files",
    [
        {"generation_config.json": {"eos_token_id": [30, 9]}},
        {"genai_config.json": {"model": {"eos_token_id": 9}}},
        {"config.json": {"text_config": {"eos_token_id": 9}}},
        {"tokenizer_config.json": {"eos_token": "w9"}},
        {"tokenizer_config.json": None, "special_tokens_map.json": {"eos_token": "w9"}},
    ],
)
def test_a_stop_token_ends_the_text(tmp_path, files):
    counting = bigrams(np.eye(40, k=1))
    assert words(wr.LanguageModel(save(tmp_path, counting, files)), "w6", 9) == ["w7", "w8"]


def test_draws_follow_the_temperature_and_the_nucleus(tmp_path):
    logits = np.full((40, 40), -np.inf)
    logits[:, [20, 7, 39, 12]] = 2 * np.log([0.5, 0.25, 0.15, 0.1])
    model = wr.LanguageModel(save(tmp_path, bigrams(logits)))

    def shares(**options):
        drawn = collections.Counter(words(model, "w5", 300, temperature=2, seed=1, **options))
        return {word: count / 300 for word, count in drawn.items()}

    # Three standard deviations are at most 0.087.
    whole = {"w20": 0.5, "w7": 0.25, "w39": 0.15, "w12": 0.1}
    assert shares() == pytest.approx(whole, abs=0.087)
    assert shares(top_p=0.7) == pytest.approx({"w20": 2 / 3, "w7": 1 / 3}, abs=0.087)
    draws = [words(model, "w5", 12, temperature=2, seed=seed) for seed in (3, 3, 4)]
    assert draws[0] == draws[1] != draws[2]
    for options in ({"temperature": 1e-300}, {"temperature": 9, "top_p": 1e-9}):
        assert words(model, "w5", 5, **options) == ["w20"] * 5


@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_no_numbers_are_an_error(tmp_path, temperature):
    logits = np.eye(40)
    logits[:, 17] = np.nan
    with pytest.raises(wr.ModelError, match="NaN"):
        words(wr.LanguageModel(save(tmp_path, bigrams(logits))), "w5", 1, temperature=temperature)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt": ""}, "no tokens"),
        ({"prompt": "\ud800"}, "not valid Unicode"),
        ({"prompt": [7, 8]}, "list of messages"),
        ({"prompt": [{"role": "user"}]}, "list of messages"),
        ({"max_new_tokens": -1}, "max_new_tokens"),
        ({"temperature": float("nan")}, "temperature"),
        ({"top_p": 0}, "top_p"),
        ({"seed": 0.5}, "seed"),
    ],
)
def test_wrong_arguments_are_refused_by_the_call_itself(model, options, message):
    with pytest.raises(wr.InputError, match=message):
        model.generate(**{"prompt": SHORT, **options})


def spelling(folder, tokenizer, tokens):
    """A model that follows each of these tokens with the next, and the last with a stop."""
    ids = [tokenizer.token_to_id(token) for token in (*tokens, "</s>")]
    logits = np.zeros((tokenizer.get_vocab_size(),) * 2)
    logits[ids[:-1], ids[1:]] = 1
    return wr.LanguageModel(save(folder, bigrams(logits), {"tokenizer.json": tokenizer.to_str()}))


def test_a_character_of_several_tokens_comes_whole(tmp_path):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = text_decoders.ByteLevel()
    tokenizer.add_special_tokens(["</s>"])
    model = spelling(tmp_path, tokenizer, tokenizer.encode(">é 🙂!").tokens)
    assert list(model.generate(">")) == ["é", " ", "🙂", "!"]
    assert list(model.generate(">", max_new_tokens=5)) == ["é", " "]


def test_a_continuation_keeps_its_first_space_and_only_a_string_gets_a_start_token(tmp_path, fed):
    pieces = ["<s>", "</s>", "▁good", "▁morn", "ing"]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=0))
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        pre_tokenizers.Metaspace(),
        text_decoders.Metaspace(),
    )
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.enable_padding(length=8)
    model = spelling(tmp_path, tokenizer, pieces[2:])
    assert list(model.generate("good")) == [" morn", "ing"]
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}")
    reply = wr.LanguageModel(tmp_path).generate([{"role": "user", "content": "good"}])
    assert list(reply) == ["morn", "ing"]
    assert fed == [2, 1, 1, 1, 1, 1]
