"""`lean` around other people's loops. They need libraries that the project does not install:

pip install transformers accelerate peft lightning
pytest --trainers tests/recompute/test_trainers.py
"""

from contextlib import nullcontext
from functools import partial
from importlib import import_module

import pytest
import torch

import fusedlab
from tests.recompute.oracle import assert_same

TOKENS = torch.randint(4096, (12, 64), generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def _only_if_asked(request):
    if not request.config.getoption("--trainers"):
        pytest.skip("needs --trainers")


def llama(lora=False):
    transformers = import_module("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 96, "num_attention_heads": 4}
    config = transformers.LlamaConfig(
        vocab_size=4096, num_hidden_layers=4, attention_dropout=0.1, use_cache=False, **sizes
    )
    model = transformers.LlamaForCausalLM(config)
    if lora:
        peft = import_module("peft")
        model = peft.get_peft_model(model, peft.LoraConfig(lora_dropout=0.1))
    return model.train()


def with_transformers(model, folder):
    transformers = import_module("transformers")
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        num_train_epochs=2,
        eval_strategy="epoch",
        save_steps=2,
        use_cpu=True,
        report_to=[],
    )
    rows = [{"input_ids": row, "labels": row} for row in TOKENS]
    return transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:4]).train


def with_lightning(model, folder):
    lightning = import_module("lightning")

    class Task(lightning.LightningModule):
        def training_step(self, tokens):
            return self.model(tokens, labels=tokens).loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    task = Task()
    task.model = model
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, default_root_dir=folder)
    return partial(trainer.fit, task, torch.utils.data.DataLoader(TOKENS, batch_size=4))


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("loop", [with_transformers, with_lightning])
def test_a_trainer_ends_with_the_same_weights(loop, lora, tmp_path):
    def train(block):
        train = loop(model := llama(lora), str(tmp_path))
        with block() as report:
            train()
        return model.state_dict(), report

    expected, _ = train(nullcontext)
    held = []
    for budget in (None, 0):
        got, report = train(partial(fusedlab.lean, budget))
        assert_same(got, expected)
        assert report.freed_bytes > 0
        held.append(report.held_bytes - TOKENS[:4].numel() * 4096 * 4)  # apart from the logits
    assert held[1] < 0.6 * held[0]
