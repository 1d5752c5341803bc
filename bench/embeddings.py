"""Real data of 300 to 784 columns, shuffled with a fixed seed.

Install it with `apt-get install dataset-fashion-mnist dict-gcide` and
`micromamba create -p ~/.cache/fastneighbors-bench/spacy -c conda-forge --no-deps spacy-model-en_core_web_lg`.
"""

import gzip
import os
import re
from functools import cache, partial
from pathlib import Path

import numpy as np

CACHE_DIRECTORY = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "fastneighbors-bench")
N_DEFINITIONS = 105_000
N_HEADWORDS = 5_000

_FASHION_DIRECTORY = Path("/usr/share/datasets/fashion-mnist")
_DICTIONARY_PATH = Path("/usr/share/dictd/gcide.dict.dz")
_SENTENCE_MODEL = "Xenova/all-MiniLM-L6-v2"
_MAX_TOKENS = 32
_TEXTS_PER_BATCH = 64


@cache
def load_fashion_mnist():
    """Return 70,000 uint8 images of 784 pixels, and their 10 classes.

    Fashion-MNIST, by Xiao, Rasul and Vollgraf (MIT), from Debian's `dataset-fashion-mnist`.
    """

    def read_files(suffix, header_bytes):
        paths = [_FASHION_DIRECTORY / f"{split}-{suffix}-ubyte.gz" for split in ("train", "t10k")]
        return np.concatenate(
            [
                np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header_bytes)
                for path in paths
            ]
        )

    labels = read_files("labels-idx1", 8)
    order = np.random.default_rng(0).permutation(len(labels))
    return read_files("images-idx3", 16).reshape(-1, 784)[order], labels[order]


@cache
def load_dictionary_embeddings():
    """Return 384-column unit vectors of definitions, and of headwords, which are queries unlike them.

    The texts are from the GNU Collaborative International Dictionary of English (GPL), in Debian's
    `dict-gcide`. The model is all-MiniLM-L6-v2 (Apache 2.0). The first call takes some minutes.
    """
    path = CACHE_DIRECTORY / "dictionary.npz"
    if not path.exists():
        text = gzip.decompress(_DICTIONARY_PATH.read_bytes()).decode("latin-1")
        senses = re.findall(r"^   (?:\d+\. )?([A-Z][a-z ][^\[\]\\{}.]{25,160})\.", text, re.MULTILINE)
        definitions = sorted({" ".join(sense.split()) for sense in senses})
        headwords = sorted({word.lower() for word in re.findall(r"^([A-Z][a-z]+) \\", text, re.MULTILINE)})
        rng = np.random.default_rng(0)
        CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        definitions = rng.permutation(definitions)[:N_DEFINITIONS].tolist()
        headwords = rng.permutation(headwords)[:N_HEADWORDS].tolist()
        vectors = _embed_texts(definitions + headwords)
        np.savez(path, definitions=vectors[: len(definitions)], headwords=vectors[len(definitions) :])
    with np.load(path) as arrays:
        return arrays["definitions"], arrays["headwords"]


@cache
def load_word_vectors():
    """Return the 300-column word vectors of spaCy's `en_core_web_lg` (MIT), at unit length."""
    vectors = np.load(next(CACHE_DIRECTORY.glob("spacy/en_core_web_lg/*/vocab/vectors")))
    vectors = np.random.default_rng(0).permutation(vectors[vectors.any(axis=1)])
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def _embed_texts(texts):
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Padding, Tokenizer, Truncation

    tokenizer = Tokenizer.from_file(hf_hub_download(_SENTENCE_MODEL, "tokenizer.json")).compile()
    encode_batch = partial(tokenizer.encode_batch, truncation=Truncation(_MAX_TOKENS))
    token_counts = np.array([len(encoding) for encoding in encode_batch(texts, padding=None)])
    session = onnxruntime.InferenceSession(hf_hub_download(_SENTENCE_MODEL, "onnx/model.onnx"))
    vectors = np.empty((len(texts), 384), np.float32)
    # Texts of equal length share a batch, so that little time is spent on padding.
    for batch in np.array_split(token_counts.argsort(), len(texts) // _TEXTS_PER_BATCH):
        encodings = encode_batch([texts[index] for index in batch], padding=Padding())
        token_ids = np.array([encoding.ids for encoding in encodings])
        mask = np.array([encoding.attention_mask for encoding in encodings])
        inputs = {"input_ids": token_ids, "attention_mask": mask, "token_type_ids": np.zeros_like(mask)}
        vectors[batch] = (session.run(None, inputs)[0] * mask[:, :, None].astype(np.float32)).sum(axis=1)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
