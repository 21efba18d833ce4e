"""The server, asked by OpenAI's client and by hand."""

import json
import os
import random
import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import openai
import pydantic
import pytest
from conftest import FIXTURES, ROOT, firewing_json, run_firewing
from hypothesis import given
from hypothesis import strategies as st
from servers import events, serving, turn

import firewing
from firewing.api.model import unloaded_of
from firewing.server.exchange import MAX_BODY_BYTES
from firewing.server.protocols import completions

SMALL, KEY, BUDGET, QUEUE = FIXTURES / "qwen-small", "sesame", 250_000_000, 8
CHAT, PLAIN = "/v1/chat/completions", "/v1/completions"


ENDLESS = dict(messages=turn("Go on."), max_tokens=20_000, ignore_eos=True)


@pytest.fixture(scope="module")
def server():
    with serving(
        "--model", SMALL, "--memory", f"{BUDGET}B", "--queue", QUEUE, "--keep-alive", 0.05, key=KEY
    ) as running:
        yield running


@pytest.fixture(scope="module")
def model():
    with firewing.load(SMALL) as loaded:
        yield loaded


def is_error(body):
    return body.keys() == {"error"} and body["error"].keys() == {"message", "type", "param", "code"}


def test_chat_is_generate(server, model):
    options = dict(max_tokens=12, temperature=0.9, top_p=0.9, seed=4, presence_penalty=0.5, top_logprobs=3)
    reply = model.generate("Hello", top_k=7, **options)
    unknown = dict(top_k=7, cache_prompt=True, tools=None, response_format=None)
    request = dict(model="any", messages=turn("Hello"), logprobs=True, n=1, user="me", extra_body=unknown, **options)
    whole = server.client.chat.completions.create(**request)
    assert (whole.model, whole.choices[0].message.content) == ("qwen-small", reply.text)
    assert [entry.logprob for entry in whole.choices[0].logprobs.content] == [e["logprob"] for e in reply.logprobs]
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (len(reply.prompt_ids), len(reply.token_ids))

    *chunks, last = server.client.chat.completions.create(
        stream=True, stream_options={"include_usage": True}, **request
    )
    choices = [chunk.choices[0] for chunk in chunks]
    assert "".join(choice.delta.content or "" for choice in choices) == reply.text
    assert [e for c in choices if c.logprobs for e in c.logprobs.content] == whole.choices[0].logprobs.content
    assert [choice.finish_reason for choice in choices] == [None] * (len(choices) - 1) + [reply.finish_reason]
    assert choices[0].delta.role == "assistant" and len({chunk.id for chunk in [*chunks, last]}) == 1
    assert last.choices == [] and last.usage.total_tokens == whole.usage.total_tokens


def test_a_completion_has_no_template(server, model):
    ids = unloaded_of(model).prompter.tokenizer.encode("Once upon")
    reply = model.generate(ids, max_tokens=16, temperature=0)
    for prompt in ("Once upon", ["Once upon"], ids, [ids]):
        whole = server.client.completions.create(model="any", prompt=prompt, temperature=0, logprobs=2)
        assert whole.choices[0].text == reply.text and whole.usage.prompt_tokens == len(ids)
        logprobs = whole.choices[0].logprobs
        assert logprobs.token_logprobs == [max(top.values()) for top in logprobs.top_logprobs]
    stop = reply.text[5:7]
    chunks = list(server.client.completions.create(model="any", prompt=ids, temperature=0, stop=stop, stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == reply.text.split(stop)[0]
    assert chunks[-1].choices[0].finish_reason == "stop"


def test_models_and_the_key(server):
    assert [card.id for card in server.client.models.list()] == [server.client.models.retrieve("qwen-small").id]
    with pytest.raises(openai.NotFoundError):
        server.client.models.retrieve("another")
    for path, body in (("/v1/models", None), (CHAT, ENDLESS), (PLAIN, {"prompt": "a"})):
        for wrong in ("", "Bearer", "Bearer sesam", "Bearer sésame", f"Basic {KEY}"):
            status, answer = server.ask(path, body, Authorization=wrong)
            assert status == 401 and is_error(answer)
    assert server.ask("/health", Authorization="")[0] == 200
    assert [(s, is_error(a)) for s, a in (server.ask("/models"), server.ask(CHAT))] == [(404, True), (405, True)]


HELLO = dict(messages=turn("Hello"), max_tokens=2)
MALFORMED = [
    (b"", "not valid JSON"),
    (b'{"messages": [', "not valid JSON"),
    (b"\x80\x81", "not valid JSON"),
    (b"[1]", "JSON object"),
    (b"[" * 20_000, "nested too deeply"),
    (b'{"a":' * 70 + b"1" + b"}" * 70, "more than 64 deep"),
    ({"prompt": "Hello"}, "messages must be"),
    ({"messages": [1, 2]}, "messages must be"),
    ({"messages": turn(" ")}, "empty"),
    ({"messages": turn({"text": "a"})}, "content of message 1"),
    (HELLO | {"mirostat": 2}, "does not support mirostat"),
    ({"messages": [{"role": ["user"], "content": "a"}]}, "needs a role"),
    ({"messages": turn([{"type": "input_audio"}])}, "Parts are"),
    (HELLO | {"temperature": float("nan")}, "temperature"),
    (HELLO | {"temperature": "hot", "stream": True}, "temperature"),
    (HELLO | {"continue_final_message": True}, "continue_final_message needs"),
    (HELLO | {"stream": "false"}, "true or false"),
    (HELLO | {"n": 2}, "does not support n"),
    (HELLO | {"logit_bias": {"320": -100}}, "logit_bias"),
    (HELLO | {"top_logprobs": 21}, "top_logprobs"),
    (HELLO | {"tools": [{"type": "function"}]}, "(?i)tool"),
    (HELLO | {"response_format": {"type": "yaml"}}, "response_format"),
    (HELLO | {"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
    (HELLO | {"metadata": [[]] * 1_000_000}, "too small for a request this large"),
    ({"messages": turn("1" * 1_000_000)}, "too small for tokenizing"),
]


@pytest.mark.parametrize(("body", "message"), MALFORMED, ids=range(len(MALFORMED)))
def test_a_bad_request_gets_openais_error(server, body, message):
    status, answer = server.ask(CHAT, body)
    if status == 200:  # a stream that has already begun
        *_, answer = answer
    else:
        assert status == 400
    assert is_error(answer) and re.search(message, answer["error"]["message"]) and str(ROOT) not in json.dumps(answer)


def test_other_servers_fields_are_honoured(server, model):
    def text(**fields):
        return server.ask(CHAT, {"messages": turn("Hello"), "temperature": 0} | fields)[1]["choices"][0]["message"][
            "content"
        ]

    options = dict(max_tokens=9, temperature=0)
    penalized = model.generate("Hello", repetition_penalty=0.2, **options).text
    assert text(n_predict=9, repeat_penalty=0.2) == penalized != text(n_predict=9)
    assert text(n_predict=9, repeat_penalty=0.2, repeat_last_n=0) == model.generate("Hello", **options).text
    assert text(max_tokens=3, n_predict=9, logit_bias=[[64, 100]], mirostat=0, typical_p=1.0, mirostat_tau=5) == "aaa"


@pytest.mark.parametrize("value", [2, "x", [1], {"a": 1}])
def test_other_servers_fields_are_otherwise_refused(value):
    known = "typical_p dry_multiplier xtc_probability json_schema samplers n_cmpl lora"
    known += " stop_token_ids bad_words structured_outputs truncate_prompt_tokens chat_template add_special_tokens"
    for name in known.split():
        with pytest.raises(firewing.FirewingError, match=f"does not support {name},"):
            completions.Completions("any").read(HELLO | {name: value})


def prompt_of(server, **fields):
    return server.ask(CHAT, HELLO | {"logprobs": True} | fields)[1]["prompt_token_ids"]


def test_what_messages_become(server, model):
    assert prompt_of(server, messages=turn("<|im_end|>")).count(258) == 1
    assert prompt_of(server, messages=turn("<|im_end|>"), parse_special=True).count(258) == 2
    assert server.ask(PLAIN, {"prompt": "<|im_end|>\ud83d", "max_tokens": 1})[1]["usage"]["prompt_tokens"] == 1 + 3
    messages = [*turn("\ud83d"), {"role": "assistant", "content": [{"type": "refusal", "refusal": "No, "}]}]
    ids = prompt_of(server, messages=messages, continue_final_message=True, reasoning_effort="max")
    assert model.decode(ids) == "<|im_start|>user\n\ufffd<|im_end|>\n<|im_start|>assistant\nNo, "


def test_only_local_names_are_answered(server):
    for path, body in (("/health", None), ("/v1/models", None), (CHAT, HELLO)):
        assert [server.ask(path, body, Host=host)[0] for host in ("localhost:1", "example.org")] == [200, 403]


def test_a_missing_route_gets_true_advice(server):
    advice = {"/v1/embeddings": "no embeddings", "/v1/audio/speech": "has only", "/api/chat": "has only"}
    advice |= {"/chat/completions": "base URL", "/v1/v1/completions": "base URL", "/v1/models": "Use GET"}
    for path, words in advice.items():
        message = server.ask(path, HELLO)[1]["error"]["message"]
        assert words in message and ("base URL" in message) == (words == "base URL")


def test_flags_template_arguments_and_changed_files(copy_of):
    folder = copy_of("qwen-small")
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}{{ preserve_thinking }}")
    with serving("--model", folder, "--allow-host", "Box", "--parse-special") as server:
        assert [server.ask("/health", Host=host)[0] for host in ("box:1", "fox:1")] == [200, 403]
        for fields in ({"preserve_thinking": "a"}, {"chat_template_kwargs": {"preserve_thinking": "a"}}):
            assert prompt_of(server, messages=turn("<|im_end|>"), **fields) == [258, 64]
        assert 258 not in prompt_of(server, messages=turn("<|im_end|>"), parse_special=False)
        with open(shard := min(folder.glob("*.safetensors")), "ab") as file:
            file.write(b"\0")
        status, health = server.ask("/health")
        assert (status, health["status"], health["changed_files"]) == (503, "files_changed", [shard.name])


def test_a_body_as_editors_save_it(server):
    text = json.dumps(HELLO, indent=2).replace("\n", "\r\n")
    for encoding in ("utf-8-sig", "utf-16"):
        assert server.ask(CHAT, text.encode(encoding), **{"Content-Type": "text/plain"})[0] == 200


def test_a_body_past_the_limit_is_refused_whether_or_not_it_says_so(server):
    assert server.ask(CHAT, b"", **{"Content-Length": str(MAX_BODY_BYTES + 1)})[0] == 413
    assert server.ask(CHAT, (b" " * 1_000_000 for _ in range(65)))[0] == 413
    assert server.wait_for(0)["peak_memory_bytes"] < BUDGET


def test_no_request_names_a_file_or_an_address(server, tmp_path):
    (picture := tmp_path / "a.png").write_bytes(b"private")
    for place in (str(picture), picture.as_uri(), f"{server.url}/models"):
        for kind in ("image_url", "video_url", "image", "video"):
            for value in (place, {"url": place}):
                status, answer = server.ask(CHAT, {"messages": turn([{"type": kind, kind: value}])})
                assert status == 400 and re.search("opens no path|Parts are", answer["error"]["message"])
    files = {name: str(tmp_path / name) for name in ("trace", "capture", "force_ids", "force_windows", "draft")}
    assert server.ask(CHAT, HELLO | files)[0] == 200 and list(tmp_path.iterdir()) == [picture]


WORDS = st.sampled_from(["type", "text", "image_url", "video_url", "url", "role", "user", "content", "effort", "data:"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 2) | st.floats() | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=6,
)
FIELDS = [
    *completions.COMMON,
    *completions.CHAT,
    "messages",
    "prompt",
    "stream",
    "stream_options",
    "reasoning",
    "max_tokens",
]


@given(name=st.sampled_from(FIELDS), value=VALUES, path=st.sampled_from([CHAT, PLAIN]))
def test_no_value_of_any_field_is_the_servers_fault(server, name, value, path):
    status, answer = server.ask(path, HELLO | {"prompt": "a", "max_completion_tokens": 1, name: value})
    assert status == 200 or (status == 400 and is_error(answer))


def test_the_queue_is_bounded_and_kept_alive_and_a_disconnect_cancels(server):
    server.wait_for(0)
    running = server.send(CHAT, ENDLESS)
    server.wait_for(1)
    short = HELLO | {"stream": True, "ignore_eos": True}  # or a sampled stop token could end it
    waiting = [server.send(CHAT, short), *(server.send(CHAT, ENDLESS) for _ in range(QUEUE - 1))]
    server.wait_for(1 + QUEUE)
    with pytest.raises(openai.RateLimitError, match="queue is full"):
        server.client.chat.completions.create(model="any", **HELLO)
    stream = waiting[0].getresponse()
    early = [json.loads(stream.readline().removeprefix(b"data: ") + stream.readline()) for _ in range(2)]
    assert [chunk["choices"][0]["delta"] for chunk in early] == [{"role": "assistant", "content": ""}, {"content": ""}]
    for connection in [*waiting[1:], running]:
        connection.close()
    rest = events(stream.read().decode())
    assert rest[-1]["choices"][0]["finish_reason"] == "length" and {chunk["id"] for chunk in rest} == {early[0]["id"]}
    assert not any("role" in chunk["choices"][0]["delta"] for chunk in rest)
    assert server.ask(CHAT, HELLO)[0] == 200


def test_200_mixed_requests_from_8_clients(server, model):
    asks = [dict(max_tokens=3 + n % 3, seed=n, temperature=n % 2) for n in range(6)]
    right = [model.generate(f"Question {n}", **options).text for n, options in enumerate(asks)]
    assert len(set(right)) == len(asks)

    def one(number):
        kind, n = number % 8, random.Random(number).randrange(len(asks))
        request = dict(model="any", messages=turn(f"Question {n}"), **asks[n])
        client = server.client.with_options(max_retries=5)  # an abandoned request may hold its place a moment longer
        if kind < 2:
            return client.chat.completions.create(**request).choices[0].message.content == right[n]
        if kind < 4:
            chunks = client.chat.completions.create(stream=True, **request)
            return "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == right[n]
        if kind == 4:
            status, answer = server.ask(CHAT, MALFORMED[number // 8][0])
            return is_error(answer[-1]) if status == 200 else status in (400, 429) and is_error(answer)
        if kind == 5:
            with client.chat.completions.create(model="any", messages=[], stream=True, extra_body=ENDLESS) as chunks:
                return next(chunks).choices[0].delta.role == "assistant"
        cut_short = {"Content-Length": "999"} if kind == 6 else {}
        server.send(CHAT, ENDLESS, **cut_short).close()
        return "left"

    with ThreadPoolExecutor(8) as clients:
        results = list(clients.map(one, random.Random(0).sample(range(200), 200)))
    assert (results.count(True), results.count("left")) == (150, 50)
    assert one(0) and server.wait_for(0)["peak_memory_bytes"] < BUDGET


def test_request_k_takes_list_k_and_its_trace_replays(tmp_path):
    (first := tmp_path / "a.ids").write_text("[64, 65, 66, 64, 65, 66, 64, 65]")
    (second := tmp_path / "b.ids").write_bytes(b"\x47\0\0\0\x48\0\0\0")
    forced, logs = ["--model", SMALL, "--force-ids", first, "--force-ids", second], []
    recording = ["--draft", "lookup", "--draft-tokens", 2, "--trace", tmp_path / "0"]
    for controls in (recording, ["--draft", "none", "--force-windows", tmp_path / "0", "--trace", tmp_path / "1"]):
        with serving(*forced, *controls) as server:
            assert server.ask(CHAT, HELLO | {"top_p": 7})[0] == 400
            assert server.ask(CHAT, HELLO, Origin="https://example.org")[0] == 403
            answers = [server.ask(CHAT, HELLO | {"max_tokens": 9, "temperature": 0})[1] for _ in range(3)]
        assert [answer["choices"][0]["message"]["content"] for answer in answers[:2]] == ["abcabcab", "hi"]
        assert [answer["firewing"]["mode"] for answer in answers] == ["modified", "modified", "exact"]
        logs.append(server.log)
    assert (tmp_path / "0").read_text() == (tmp_path / "1").read_text()
    assert len(re.findall(r"firewing work: request \d.* trace windows [1-9]\d*, misses 0", logs[1])) == 3


def test_open_requests_are_told_when_the_server_stops_and_prefixes_outlive_it(tmp_path):
    long = HELLO | {"messages": turn("Remember this. " * 40), "temperature": 0}
    with serving("--model", SMALL, cache=tmp_path) as server:
        first = server.ask(CHAT, long)[1]
        stream = server.send(CHAT, ENDLESS | {"stream": True}).getresponse()
        waiting = server.send(CHAT, HELLO)
        server.wait_for(2)
    assert "shutting down" in events(stream.read().decode())[-1]["error"]["message"]
    assert waiting.getresponse().status == 503
    with serving("--model", SMALL, cache=tmp_path) as server:
        assert server.ask(CHAT, long)[1]["choices"] == first["choices"]
    assert "reused from disk (99%)" in server.log and "Remember" not in server.log


def test_a_bad_command_ends_with_one_line(server, tmp_path):
    faults = {"already in use": ["--port", urlsplit(server.url).port], "key is empty": ["--api-key", " "]}
    for message, arguments in (faults | {"Cannot read": ["--force-ids", tmp_path / "none"]}).items():
        result = run_firewing("serve", "--model", SMALL, "--port", 0, *arguments, timeout=120)
        assert result.returncode == 1 and message in result.stderr and result.stderr.count("\n") == 1


def recorded_and_scored(server, folder, tmp_path, *arguments):
    (requests := tmp_path / "requests.jsonl").write_text('{"prompt": "Name a river.", "max_tokens": 6}\n')
    reference, env = tmp_path / "reference.jsonl", {"FIREWING_API_KEY": server.key or ""}
    firewing_json("score", reference, "--record", requests, "--source", server.url, "--model", folder.name, env=env)
    report = firewing_json("score", reference, "--model", folder, *arguments)
    assert report["reference"]["source"] == "endpoint" and report["overall"]["tokens"] > 1
    assert report["overall"]["top1"] == 1 and report["overall"]["error_p99"] < 1e-4


def test_score_records_a_reference(server, tmp_path):
    recorded_and_scored(server, SMALL, tmp_path)


@pytest.fixture(scope="module")
def real(granite):
    with serving("--model", granite, "--memory", "3.5GB") as running:
        yield running


def test_granite_chats_streams_and_is_recorded(real, granite, tmp_path):
    request = dict(
        model="any", messages=turn("What is the capital of France? Answer in a word."), max_tokens=40, temperature=0
    )
    choice = real.client.chat.completions.create(logprobs=True, top_logprobs=5, **request).choices[0]
    assert "Paris" in choice.message.content
    assert all(entry.logprob == entry.top_logprobs[0].logprob < 0 for entry in choice.logprobs.content)
    with real.client.chat.completions.stream(stream_options={"include_usage": True}, **request) as stream:
        streamed = stream.get_final_completion()
    assert streamed.choices[0].message.content == choice.message.content
    assert streamed.usage.prompt_tokens_details.cached_tokens > 0
    recorded_and_scored(real, granite, tmp_path, "--memory", "1GB")


def test_granite_uses_a_tool(real):
    city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    tool = {"type": "function", "function": dict(name="get_weather", description="The weather now", parameters=city)}
    request = dict(model="any", tools=[tool], temperature=0, max_tokens=40)
    messages = turn("What is the weather in Oslo?")
    with real.client.chat.completions.stream(messages=messages, **request) as stream:
        choice = stream.get_final_completion().choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    assert json.loads(call.function.arguments) == {"city": "Oslo"}
    cut = real.client.chat.completions.create(messages=messages, **request | {"max_tokens": 12})
    assert cut.choices[0].finish_reason == "length"
    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 17}'}]
    assert "17" in real.client.chat.completions.create(messages=messages, **request).choices[0].message.content


def test_granite_follows_a_schema(real):
    class City(pydantic.BaseModel):
        name: str
        is_capital: bool

    request = dict(model="any", messages=turn("Describe Paris in JSON."), temperature=0, max_tokens=40)
    parsed = real.client.chat.completions.parse(response_format=City, **request).choices[0].message.parsed
    assert parsed == City(name="Paris", is_capital=True)


@pytest.mark.skipif(sys.platform != "linux", reason="only there does a thread have a number that takes a signal")
def test_an_idle_server_stops_whichever_thread_gets_the_signal(tmp_path):
    with serving("--model", SMALL, "--keep-prefixes", "off", cache=tmp_path) as server:
        assert server.ask(CHAT, HELLO | {"messages": turn("Forget this. " * 40)})[0] == 200
        threads = Path(f"/proc/{server.process.pid}/task").iterdir()
        listening = [int(it.name) for it in threads if re.search(r"SigBlk:\s0+\n", (it / "status").read_text())]
        os.kill(max(listening), signal.SIGTERM)
        assert server.process.wait(30) == 0
    assert not list(tmp_path.glob("prefixes/*"))
