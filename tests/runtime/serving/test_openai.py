"""OpenAI's two routes, through the official client."""

import openai
import pytest
from support import tiny
from support.service import TEXT, openai_client, serving

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

RULES = {"no_repeat_ngram_size": 1}
COMMON = {"model": "any", "max_tokens": 12, "extra_body": RULES}
MESSAGES = [{"role": "user", "content": TEXT}]


@pytest.fixture(scope="module")
def fp32_service(zoo):
    """For comparisons with transformers, which int8 does not match exactly."""
    with serving(zoo.bundle("t5-v1.1")) as running:
        yield running


@pytest.fixture
def client(service):
    with openai_client(service) as opened:
        yield opened


@pytest.fixture
def generate(service):
    return lambda text=TEXT, **options: service.decoder.generate(text, max_new_tokens=12, **RULES, **options)


def test_both_routes_give_transformers_ids(zoo, fp32_service):
    expected = tiny.greedy(zoo.model("t5-v1.1"), fp32_service.decoder.tokenize(TEXT), max_new_tokens=12, **RULES)
    result = fp32_service.decoder.generate(TEXT, max_new_tokens=12, **RULES)
    with openai_client(fp32_service) as client:
        chat = client.chat.completions.create(messages=MESSAGES, **COMMON)
        completion = client.completions.create(prompt=TEXT, **COMMON)
    assert chat.choices[0].token_ids == completion.choices[0].token_ids == result.token_ids == expected
    assert chat.choices[0].message.content == completion.choices[0].text == result.text
    assert chat.usage == completion.usage and chat.usage.completion_tokens == 12
    openai.types.chat.ChatCompletion.model_validate(chat.to_dict())  # which the client itself does not check


def test_the_last_user_message_is_the_source_and_what_frameworks_add_is_harmless(client, generate):
    messages = [
        {"role": "system", "content": "You are helpful."},
        {"role": "user", "content": "earlier"},
        {"role": "assistant", "content": None},
        {"role": "user", "name": "A", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b c"}]},
    ]
    added = {"tools": [], "response_format": {"type": "text"}, "top_p": 1, "logprobs": False, "reasoning_effort": None}
    answer = client.chat.completions.create(
        model="any", messages=messages, max_completion_tokens=12, stop="", extra_body=RULES, **added
    )
    assert answer.choices[0].token_ids == generate("a\nb c").token_ids != generate("earlier").token_ids


def test_a_chat_stream_adds_up_to_the_whole_answer_in_the_clients_own_helper(client):
    options = {"messages": MESSAGES, "n": 2, "temperature": 2, "seed": 1, "logprobs": True, **COMMON}
    options |= {"max_tokens": 200, "extra_body": {"forced_eos_token_id": 1, "sequence_bias": [[[1], 5.0]]}}
    whole = client.chat.completions.create(**options)
    with client.chat.completions.stream(stream_options={"include_usage": True}, **options) as stream:
        streamed = stream.get_final_completion()
    for ours, theirs in zip(streamed.choices, whole.choices, strict=True):
        assert (ours.message.role, ours.message.content) == ("assistant", theirs.message.content)
        assert (ours.finish_reason, len(ours.logprobs.content)) == ("stop", len(theirs.token_ids))
    assert streamed.usage == whole.usage


def test_stop_is_left_out_of_the_text_whole_or_streamed(client, generate):
    text = generate().text
    stop = text[len(text) // 2 :][:3]
    expected = text.partition(stop)[0]
    (choice,) = client.completions.create(prompt=TEXT, stop=["\0", stop], logprobs=0, **COMMON).choices
    assert (choice.text, choice.finish_reason, "".join(choice.logprobs.tokens)) == (expected, "stop", expected)
    assert expected and len(choice.token_ids) < 12
    chunks = client.completions.create(prompt=TEXT, stop=stop, stream=True, **COMMON)
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected
    chunks = client.chat.completions.create(messages=MESSAGES, stop=stop, stream=True, **COMMON)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected


@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        ({"temperature": 2, "seed": 1}, {"do_sample": True, "temperature": 2, "top_k": 0, "seed": 1}),
        ({"extra_body": RULES | {"num_beams": 4}}, {"num_beams": 4}),
    ],
)
def test_n_gives_samples_or_the_best_beams_for_each_prompt(client, generate, sent, meant):
    results = [generate(text, num_return_sequences=3, **meant) for text in (TEXT, "other")]
    expected = [output.token_ids for result in results for output in (result, *result.alternatives)]
    answer = client.completions.create(prompt=[TEXT, "other"], n=3, **COMMON | sent)
    assert [(choice.index, choice.token_ids) for choice in answer.choices] == list(enumerate(expected))
    assert answer.usage.completion_tokens == sum(map(len, expected)) and expected[0] != expected[1]
    texts = [""] * 3
    for chunk in client.completions.create(prompt=TEXT, n=3, stream=True, **COMMON | sent):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [choice.text for choice in answer.choices[:3]]


def test_n_repeats_what_greedy_search_gives(client, generate):
    answer = client.completions.create(prompt=[TEXT, " "], n=2, temperature=0, **COMMON)
    assert [choice.text for choice in answer.choices] == [generate().text] * 2 + [""] * 2
    assert answer.usage.completion_tokens == 24


def test_a_client_can_switch_off_a_default_stop_and_default_logprobs(zoo, generate):
    text = generate().text
    with serving(zoo.bundle("t5-v1.1", "int8"), defaults={"stop_before": text[3:5], "top_logprobs": 1}) as service:
        create = openai_client(service).chat.completions.create
        (usual,) = create(messages=MESSAGES, **COMMON).choices
        (plain,) = create(messages=MESSAGES, stop=[], logprobs=False, **COMMON).choices
    assert usual.message.content == text.partition(text[3:5])[0] and usual.logprobs
    assert (plain.message.content, plain.logprobs) == (text, None)


def test_logprobs_are_transformers_and_name_the_likeliest_tokens(zoo, fp32_service):
    with openai_client(fp32_service) as client:
        (choice,) = client.completions.create(prompt=TEXT, logprobs=3, **COMMON).choices
        (chat,) = client.chat.completions.create(messages=MESSAGES, logprobs=True, top_logprobs=3, **COMMON).choices
    source, ids, found = fp32_service.decoder.tokenize(TEXT), choice.token_ids, choice.logprobs
    expected = tiny.logits(zoo.model("t5-v1.1"), source, [0, *ids[:-1]]).log_softmax(-1)
    assert found.token_logprobs == pytest.approx(expected[range(12), ids].tolist(), abs=1e-3)
    pieces = tiny.make_tokenizer("t5-v1.1").convert_ids_to_tokens
    for position, token in enumerate(chat.logprobs.content):
        top = expected[position].topk(3)
        assert [each.logprob for each in token.top_logprobs] == pytest.approx(top.values.tolist(), abs=1e-3)
        for each, piece in zip(token.top_logprobs, pieces(top.indices.tolist()), strict=True):
            assert position == 0 or each.token in (token.token, (piece or "").replace("▁", " "))
        assert found.top_logprobs[position].keys() == {token.token, *(each.token for each in token.top_logprobs)}
        assert choice.text.startswith(token.token, found.text_offset[position])
        assert bytes(token.bytes).decode() == token.token == found.tokens[position]


@pytest.mark.parametrize(
    ("fields", "cause", "code", "param"),
    [
        ({"messages": []}, 'role "user"', "invalid_value", "messages"),
        ({"messages": [{}]}, "missing required field role", "invalid_value", "messages"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "only text",
            "invalid_value",
            "messages",
        ),
        ({"messages": [{"role": "user", "content": "a " * 900}]}, "limit of", "context_length_exceeded", "messages"),
        ({"tools": [{"type": "function"}]}, "tools is not supported", "unsupported_parameter", "tools"),
        ({"response_format": {"type": "json_object"}}, "not supported", "unsupported_parameter", "response_format"),
        ({"presence_penalty": 1}, "not supported", "unsupported_parameter", "presence_penalty"),
        ({"n": 3, "extra_body": {"num_beams": 2}}, "needs as many beams", "invalid_value", "n"),
        ({"n": 257}, "256", "invalid_value", "n"),
        ({"max_tokens": 0}, "from 1", "invalid_value", "max_tokens"),
        ({"top_p": 2}, "top_p", "invalid_value", "top_p"),
        ({"extra_body": {"max_new_tokens": 4096}}, "limit of 340", "invalid_value", "max_new_tokens"),
        ({"extra_body": {"beam_size": 2}}, "Use num_beams", "unknown_parameter", "beam_size"),
        ({"extra_body": {"num_return_sequences": 2}}, "is n", "unsupported_parameter", "num_return_sequences"),
    ],
)
def test_what_cannot_be_honoured_is_refused_with_a_code_and_the_field(client, fields, cause, code, param):
    with pytest.raises(openai.BadRequestError, match=cause) as refusal:
        client.chat.completions.create(**{"model": "any", "messages": MESSAGES} | fields)
    assert (refusal.value.code, refusal.value.param) == (code, param)


def test_every_other_refusal_has_a_code_too(service):
    def problem(response):
        return response.status_code, response.json()["error"]["code"], response.json()["error"]["param"]

    def post(**request):
        return problem(service.http.post("/v1/completions", **request))

    assert post(json={}) == (400, "missing_required_parameter", "prompt")
    assert post(json={"prompt": ["a", "a " * 900]}) == (400, "context_length_exceeded", "prompt")
    assert post(json={"prompt": "a", "timeout": 1e-9}) == (408, "timeout", "timeout")
    assert post(content="{") == (400, "invalid_body", None)
    assert post(content=" " * 50_001) == (413, "request_too_large", None)
    assert post(json={}, headers={"Authorization": ""}) == (401, "invalid_api_key", None)
    assert problem(service.http.post("/generate", json={"texts": ["a", "a " * 900]}))[2] == "texts"
    assert problem(service.http.get("/v1/completions")) == (405, "method_not_allowed", None)


def test_max_tokens_is_a_ceiling(client):
    endless = {"model": "any", "messages": MESSAGES, "extra_body": {"suppress_tokens": [1]}}
    for limit in ({"max_tokens": 4096}, {"max_completion_tokens": 10**9}, {"max_tokens": -1}):
        answer = client.chat.completions.create(**endless, **limit)
        assert (answer.usage.completion_tokens, answer.choices[0].finish_reason) == (340, "length")
    for own, ceiling, length in (
        ({"max_new_tokens": 2}, 8, 2),
        ({"max_length": 4}, 4096, 3),
        ({"max_length": 9}, 4, 4),
    ):
        answer = client.chat.completions.create(
            **endless | {"extra_body": endless["extra_body"] | own}, max_tokens=ceiling
        )
        assert answer.usage.completion_tokens == length


def test_fields_that_cannot_change_the_output_are_taken(client, generate):
    fields = {"store": True, "metadata": {"a": "b"}, "service_tier": "flex", "reasoning_effort": "low", "seed": -1}
    others = {"top_k": -1, "min_p": 0, "logprobs": False, "tools": [{"type": "function"}], "tool_choice": "none"}
    others |= {"functions": [{"name": "look_up"}], "function_call": "none"}
    sent = COMMON | {"extra_body": RULES | fields | others}
    assert client.chat.completions.create(messages=MESSAGES, **sent).choices[0].token_ids == generate().token_ids
    assert client.completions.create(prompt=TEXT, **sent).choices[0].token_ids == generate().token_ids
    samples = [client.completions.create(prompt=TEXT, temperature=2, seed=n, **COMMON) for n in (-7, -7, -1, -1)]
    first, second, third, fourth = (each.choices[0].token_ids for each in samples)
    assert first == second and third != fourth
