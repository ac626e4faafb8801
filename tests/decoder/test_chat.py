"""`latens chat`, with its messages on standard input."""

import io
import json
import signal
import sys
from pathlib import Path

import pytest
import torch
import transformers

import latens
from latens import cli
from latens._decoder import conversation as _conversation
from latens._decoder.sampling import Sampling
from support import checkpoints
from support.checkpoints import SPOKEN

TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


@pytest.fixture
def model(tmp_path):
    """It draws only letters, so its text is tokenized as it was drawn."""
    folder = checkpoints.write(tmp_path / "model", max_position_embeddings=200)
    head = checkpoints.tensors(folder)["lm_head.weight"]
    letters = transformers.AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids(
        list("abcdefghijklmnop")
    )
    only = torch.zeros_like(head)
    only[letters] = 64 * torch.cat([head[:8], -head[:8]])
    checkpoints.change_tensors(folder, {"lm_head.weight": only})
    checkpoints.change_json(folder / "tokenizer_config.json", chat_template=TEMPLATE)
    return folder


@pytest.fixture
def chat(model, monkeypatch, capsys, tmp_path):
    """Gives the answers and the notes."""
    monkeypatch.chdir(tmp_path)

    def run(lines, *options):
        monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(lines)))
        fixed = "--model", str(model), "--max-tokens", "12", "--temperature", "0"
        monkeypatch.setattr(sys, "argv", ["latens", "chat", *fixed, *options])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        assert ended.value.code == 0
        out, err = capsys.readouterr()
        return out.splitlines(), err

    return run


@pytest.fixture
def fed(monkeypatch):
    """The tokens that each decoder was fed."""
    feed, by_decoder = latens._core.Decoder.feed, {}

    def counted(decoder, ids, logits):
        by_decoder.setdefault(decoder, []).extend(ids)
        feed(decoder, ids, logits)

    monkeypatch.setattr(latens._core.Decoder, "feed", counted)
    return by_decoder.values()


def saved(file="saved"):
    return json.loads(Path(file).read_text())


def require_greedy(model, messages):
    """Each token of the last answer is the best by transformers, given the whole conversation."""
    ids = transformers.AutoTokenizer.from_pretrained(model).apply_chat_template(messages)["input_ids"][:-1]
    count = len(messages[-1]["content"])
    expected = checkpoints.their_logits(model, ids[:-1])[-count:, :SPOKEN]
    assert (expected.amax(1) - expected[range(count), ids[-count:]]).max() < 0.1 * expected.std()
    return ids


def test_no_token_is_read_twice(chat, model, fed, device):
    lines = ["\ufeffOne <|end|>\r", "", "Two\\", "lines", "/save saved", "/exit", "Unread"]
    answers, notes = chat(lines, "--system", "Be brief.", "--device", device)
    contents = ["Be brief.", "One <|end|>", answers[0], "Two\nlines", answers[1]]
    assert [message["content"] for message in saved()] == contents
    assert [len(answer) for answer in answers] == [12, 12]
    assert notes.count("--max-tokens") == 2
    assert list(fed) == [latens.Model.load(model).generate(saved()).prompt_ids[: -len("[assistant]") - 2]]


@pytest.mark.parametrize("change", [None, "template", "capacity"])
def test_an_answer_follows_from_the_whole_conversation(chat, model, fed, monkeypatch, device, change):
    if change == "template":  # as Qwen3's drops the thinking of earlier turns
        rewriting = TEMPLATE.replace("m.content", "m.content if loop.last else m.content[3:]")
        checkpoints.change_json(model / "tokenizer_config.json", chat_template=rewriting)
    if change == "capacity":
        monkeypatch.setattr(_conversation, "_LEAST_CAPACITY", 1)
    chat(["One", "Two", "Six", "/save saved"], "--device", device)
    assert len(fed) == {None: 1, "template": 3, "capacity": 2}[change]
    if change == "template":
        ids = latens.Model.load(model).generate(saved()[:-1]).prompt_ids
        assert list(fed)[-1][: len(ids)] == ids
    else:
        assert list(fed)[-1] == require_greedy(model, saved())[:-1]


def test_the_cache_outlasts_a_spelling_that_is_not_the_tokenizer_s(chat, model, fed):
    (answer,), _ = chat(["One"])
    tokenizer = json.loads((model / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"][answer[:2]] = SPOKEN
    tokenizer["model"]["merges"] = [list(answer[:2])]
    (model / "tokenizer.json").write_text(json.dumps(tokenizer))
    assert chat(["One", "Two", "/save saved"])[0][0] == answer
    assert len(fed) == 2
    assert SPOKEN in latens.Model.load(model).generate(saved()).prompt_ids
    assert SPOKEN not in list(fed)[1]


@pytest.mark.parametrize(("call", "letters"), [(1, 0), (6, 5)], ids=["in the prompt", "in the answer"])
def test_ctrl_c_ends_the_answer_and_keeps_the_conversation(chat, model, fed, monkeypatch, call, letters):
    feed, calls = latens._core.Decoder.feed, []

    def interrupted(*arguments):
        feed(*arguments)
        calls.append(None)
        if len(calls) == call:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(latens._core.Decoder, "feed", interrupted)
    handler = signal.getsignal(signal.SIGINT)
    answers, _ = chat(["One", "Two", "/save saved"])
    assert [len(answer) for answer in answers] == [letters, 12]
    assert [message["content"] for message in saved()] == ["One", answers[0], "Two", answers[1]]
    assert list(fed) == [require_greedy(model, saved())[:-1]]
    assert signal.getsignal(signal.SIGINT) == handler


def test_outgrowing_the_context_says_so_and_loses_nothing(chat, model):
    lines = ["1" * 100, "2" * 45, "3", "/save full", "/save full", "/forget", "/save saved"]
    answers, notes = chat(lines)
    assert [len(answer) for answer in answers] == [12, 6, 12]
    for words in "context is full", "Not sent", "the context holds 200", "File exists":
        assert notes.count(words) == 1
    assert [message["content"] for message in saved("full")] == [lines[0], answers[0], lines[1], answers[1]]
    assert [message["content"] for message in saved()] == [lines[1], answers[1], "3", answers[2]]
    require_greedy(model, saved())


def test_an_answer_that_ends_by_itself_keeps_the_cache(chat, model, fed):
    (answer,), _ = chat(["One"])
    checkpoints.change_json(model / "config.json", eos_token_id=next(iter(fed))[-1])
    answers, notes = chat(["One", "Two"])
    assert answers[0] == answer[: answer.index(answer[-2])]
    assert (notes.count("--max-tokens") < 2, len(fed)) == (True, 2)


def test_a_saved_conversation_goes_on(chat):
    answers, _ = chat(["One", "/save saved", "Two"], "--system", "é")
    assert chat(["Two"], "--resume", "saved")[0] == answers[1:]
    chat(["/save other"], "--resume", "saved", "--system", "New")
    assert saved("other") == [{"role": "system", "content": "New"}, *saved()[1:]]


def test_a_seed_fixes_the_answers(chat):
    first, again, other = (chat(["One"], "--temperature", "50", "--seed", seed)[0] for seed in "112")
    assert first == again != other


@pytest.mark.parametrize("settings", [(1, 0, 1), (2, 4, 1), (1, 0, 0.8), (1.5, 4, 0.7), (1e-44, 99, 1e-9)])
def test_chat_draws_with_transformers_probabilities(device, settings):
    logits = torch.tensor([0, 2, -1, 1.5, 0.5, 1, -0.5])
    scores = transformers.TopKLogitsWarper(settings[1] or 7)(None, logits[None].double() / settings[0])
    p = transformers.TopPLogitsWarper(settings[2])(None, scores)[0].softmax(0)
    generator = torch.Generator(device).manual_seed(0)
    tokens = torch.tensor([Sampling(*settings).draw(logits.to(device), generator) for _ in range(1000)])
    assert ((tokens.bincount(minlength=7) / 1000 - p).abs() <= 4 * (p * (1 - p) / 1000).sqrt()).all()
