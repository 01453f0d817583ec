"""Loading a tokenizer: its class, and its BOS token."""

import json

import pytest
import transformers
from tokenizers import processors

from forerun.api.tokenizer import Tokenizer
from tests.tiny import byte_tokenizer


def save_tokenizer(backend, directory, **config):
    backend.save_pretrained(directory)
    path = directory / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    return str(directory)


def test_byte_level_tokenizer_with_the_llama_class_is_not_garbled(tmp_path, monkeypatch):
    backend, text = byte_tokenizer(), "Hello wörld\n日本"
    directory = save_tokenizer(backend, tmp_path, tokenizer_class="LlamaTokenizerFast")
    # This is the class that AutoTokenizer selects in transformers 5.17.
    monkeypatch.setattr("forerun.api.tokenizer.AutoTokenizer", transformers.LlamaTokenizer)
    tokenizer = Tokenizer.load(directory, trust_remote_code=False)
    assert tokenizer.encode(text) == backend.backend_tokenizer.encode(text).ids
    assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.parametrize("file_adds_bos", [False, True])
@pytest.mark.parametrize("add_bos_token", [None, False, True])
def test_add_bos_token_is_honoured_and_bos_is_not_repeated(tmp_path, file_adds_bos, add_bos_token):
    backend = byte_tokenizer()
    text_ids, bos_id = backend.encode("hi"), backend.bos_token_id
    if file_adds_bos:
        processor = processors.TemplateProcessing("<|begin|> $A", special_tokens=[("<|begin|>", bos_id)])
        backend.backend_tokenizer.post_processor = processor
    tokenizer = Tokenizer.load(save_tokenizer(backend, tmp_path, add_bos_token=add_bos_token), trust_remote_code=False)
    expects_bos = file_adds_bos if add_bos_token is None else add_bos_token
    assert tokenizer.encode("hi") == [bos_id] * expects_bos + text_ids
    assert tokenizer.encode("<|begin|>hi") == [bos_id, *text_ids]
    assert tokenizer.encode("hi", add_special_tokens=False) == text_ids


@pytest.mark.parametrize("add_eos_token", [False, True])
def test_add_eos_token_is_honoured(tmp_path, add_eos_token):
    backend = byte_tokenizer()
    tokenizer = Tokenizer.load(save_tokenizer(backend, tmp_path, add_eos_token=add_eos_token), trust_remote_code=False)
    assert tokenizer.encode("hi") == backend.encode("hi") + [backend.eos_token_id] * add_eos_token
