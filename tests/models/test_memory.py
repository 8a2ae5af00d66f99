import json
import os
import subprocess
import sys

import pytest
import torch

from icot_perf.models.network import empty_module
from tests import tiny
from tests.models.saving import prefixed, save_icot


@pytest.mark.costly
@pytest.mark.skipif(not os.access("/proc/self/clear_refs", os.W_OK), reason="the peak is read from Linux's /proc")
def test_loading_takes_little_more_than_the_models_size(tmp_path):
    """As in GPT-2 small, the tied embeddings are a third of the weights."""
    small = tiny.model("llama3")
    sizes = {
        "hidden_size": 768,
        "head_dim": 128,
        "intermediate_size": 2048,
        "vocab_size": 24_000,
        "num_hidden_layers": 6,
    }
    module = empty_module(type(small.config).from_dict(small.config.to_dict() | sizes), torch.float32, "cpu")
    for parameter in module.parameters():
        parameter.fill_(1)
    module.save_pretrained(tmp_path / "sharded", max_shard_size="15MB")
    tiny.tokenizer().save_pretrained(tmp_path / "sharded")
    pickled = save_icot(prefixed("base_model.", module.state_dict()), tmp_path / "icot", str(tmp_path / "sharded"))
    folders = [tiny.save(small, tmp_path / "tiny"), tmp_path / "sharded", pickled]
    done = subprocess.run(
        [sys.executable, "-m", "tests.models.peak_memory", *folders],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        stdout=subprocess.PIPE,
        check=True,
    )
    shares = [growth / (4 * module.num_parameters()) for growth in json.loads(done.stdout)]
    assert len(shares) == 4 and all(0.9 < share < 1.3 for share in shares), shares
