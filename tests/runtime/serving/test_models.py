"""Several models in one server."""

import openai
import pytest
from support import native
from support.service import KEY, TEXT, listening, metrics, openai_client, serving

from specdec import runtime
from specdec.engines.bundle.names import named_bundles
from specdec.runtime.serving.app import create_app

SHORT = {"text": TEXT, "max_new_tokens": 6}


@pytest.fixture(scope="module")
def service(zoo):
    native.need_kernels()
    with (
        runtime.Decoder(
            zoo.bundle("t5-v1.1", "int8"), "cpu", max_batch_size=1, max_queue=0, defaults={"truncate": True}
        ) as t5,
        runtime.Decoder(
            zoo.bundle("nllb"), "cpu", defaults={"source_lang": "eng_Latn", "target_lang": "deu_Latn"}
        ) as nllb,
        listening(create_app({"t5": t5, "org/nllb": nllb}, KEY)) as running,
    ):
        running.decoders = {"t5": t5, "org/nllb": nllb}
        yield running


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_request_goes_to_the_model_that_it_names_and_is_counted_under_it(service):
    client = openai_client(service)
    assert [model.id for model in client.models.list()] == ["t5", "org/nllb"]
    for name, decoder in service.decoders.items():
        expected = decoder.generate(TEXT, max_new_tokens=6).token_ids
        before = metrics(service)
        assert service.http.post("/generate", json={"model": name, **SHORT}).json()["token_ids"] == expected
        answer = client.completions.create(model=name, prompt=TEXT, max_tokens=6)
        assert (answer.model, answer.choices[0].token_ids, client.models.retrieve(name).id) == (name, expected, name)
        changed = {key: value - before[key] for key, value in metrics(service).items() if value != before[key]}
        assert changed["specdec_output_tokens_total", name] == 2 * len(expected)
        assert all(name in key for key in changed if key[0].startswith("specdec_"))
    with pytest.raises(openai.NotFoundError, match="The models are: t5, org/nllb"):
        client.chat.completions.create(model="gpt", messages=[{"role": "user", "content": TEXT}])


def test_an_unknown_or_missing_name_gets_the_list_and_makes_no_label(service):
    answers = [service.http.post("/generate", json=SHORT | named) for named in ({"model": "gpt"}, {})]
    assert [answer.status_code for answer in answers] == [404, 400]
    assert all("t5, org/nllb" in answer.json()["error"]["message"] for answer in answers)
    assert "gpt" not in service.http.get("/metrics").text


def test_one_model_is_checked_only_if_it_has_a_name(zoo):
    def statuses(running):
        return [running.http.post("/generate", json=SHORT | {"model": name}).status_code for name in (None, "a", "b")]

    with serving(zoo.bundle("t5-v1.1", "int8")) as unnamed, listening(create_app({"a": unnamed.decoder})) as named:
        assert (statuses(unnamed), statuses(named)) == ([200, 200, 200], [200, 200, 404])


def test_one_models_full_queue_leaves_the_other_open(service):
    with service.decoders["t5"].stream(TEXT):
        answers = [service.http.post("/generate", json={"model": name, **SHORT}) for name in service.decoders]
    assert [answer.status_code for answer in answers] == [503, 200]


def test_info_gives_each_models_limits_back_end_and_defaults(service):
    t5, nllb = service.http.get("/info").json()["models"]
    assert t5["limits"] == {"source_tokens": 350, "new_tokens": 340, "draft_length": 16, "batch_size": 1}
    assert [t5[key] for key in ("name", "precision", "device", "backend")] == ["t5", "int8", "cpu", "native-cpu"]
    assert (nllb["precision"], nllb["backend"]) == ("fp32", "native-cpu")
    assert t5["defaults"]["truncate"] and t5["defaults"]["eos_token_id"] and "truncate" not in nllb["defaults"]
    assert "deu_Latn" in nllb["languages"]


def test_names_on_the_command_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lr=0.1").mkdir()
    assert named_bundles(["lr=0.1"]) == [(None, "lr=0.1")]
    assert named_bundles(["de=lr=0.1", "models/fr/"]) == [("de", "lr=0.1"), ("fr", "models/fr/")]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("a/x b/x", "Two bundles are named x"),
        ("=b", "cannot name a model"),
        ("a=", "names no bundle"),
        ("small={t5} large={t5} --max-new-tokens 999", "small: max_new_tokens=999 is over"),
        ("{t5} --num-beams many --batch-size 2", "Bad option num_beams"),
        ("{t5} --drain-delay nan", "from 0 to 3600"),
    ],
)
def test_a_bad_command_line_is_refused_before_anything_listens(zoo, cli, words, cause):
    done = cli("serve", *words.format(t5=zoo.bundle("t5")).split())
    assert done.status == 2 and cause in done.err
