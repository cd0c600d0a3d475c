"""Constrained models in other people's training loops."""

import copy

import lightning
import peft
import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import manifold_caution as mc
from tests.optim.helpers import OPTIMIZERS, assert_identical, batch, muon_and_adamw, network, train

pytestmark = pytest.mark.filterwarnings("ignore")  # the libraries' own advice and deprecations
every_optimizer = pytest.mark.parametrize("name", OPTIMIZERS)
BUILDERS = OPTIMIZERS | {"Muon and AdamW": muon_and_adamw, "Muon": mc.Muon}


class Regression(lightning.LightningModule):
    def __init__(self, name, seed=0):
        super().__init__()
        self.name, self.model = name, network(seed=seed)

    def training_step(self, _):
        x, y = batch(self.global_step)
        return (self.model(x) - y).square().mean()

    def configure_optimizers(self):
        return BUILDERS[self.name](self.parameters())


@pytest.mark.parametrize("name", BUILDERS)
def test_lightning_trains_and_resumes_as_a_plain_loop_does(name, tmp_path):
    def fit(module, steps, **options):
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(max_steps=steps, accelerator="cpu", **quiet)
        trainer.fit(module, torch.utils.data.DataLoader(range(5)), **options)
        return trainer

    fit(Regression(name), 5).save_checkpoint(tmp_path / "last.ckpt")
    resumed, plain = Regression(name, seed=1), network()
    fit(resumed, 10, ckpt_path=tmp_path / "last.ckpt")
    train(plain, BUILDERS[name](plain.parameters()), range(10))
    assert_identical(resumed.model.state_dict(), plain.state_dict())


def language_model():
    torch.manual_seed(0)
    sizes = {
        "hidden_size": 16,
        "intermediate_size": 24,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=20, tie_word_embeddings=True, **sizes)
    )
    mc.constrain(model, "model.embed_tokens.weight", mc.Sphere())
    mc.constrain(model, "model.layers.0.mlp.up_proj.weight", mc.Stiefel())
    return mc.constrain(model, "model.layers.0.mlp.down_proj.weight", mc.SpectralSphere())


def hugging_face_trainer(model, optimizer, folder):
    text = [
        {"input_ids": list(range(i, i + 8)), "labels": list(range(i, i + 8))} for i in range(12)
    ]
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=20,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        save_steps=10,
        logging_steps=5,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    return transformers.Trainer(model, arguments, train_dataset=text, optimizers=(optimizer, None))


@pytest.mark.parametrize(
    "make",
    [
        OPTIMIZERS["AdamW"],
        OPTIMIZERS["AdamP"],
        OPTIMIZERS["Cautious"],
        muon_and_adamw,
        lambda p: mc.Atlas(p, total_steps=20, probe_every=None, safe_step=False),
    ],
)
def test_the_hugging_face_trainer_trains_and_resumes(make, tmp_path):
    model, resumed = language_model(), language_model()
    trainer = hugging_face_trainer(model, make(model.parameters()), tmp_path)
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert losses[-1] < 0.95 * losses[0]
    assert len(mc.violations(model)) == 3
    assert max(mc.violations(model).values()) < 1e-5
    again = hugging_face_trainer(resumed, make(resumed.parameters()), tmp_path / "again")
    again.train(resume_from_checkpoint=str(tmp_path / "checkpoint-10"))
    assert_identical(resumed.state_dict(), model.state_dict())


def test_lora_on_stiefel_trains_and_resumes_through_peft_and_the_trainer(tmp_path):
    def fit(folder, **options):
        base = mc.unconstrain(language_model())
        model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))
        mc.constrain(model, "*.lora_A.*.weight", mc.Stiefel())
        optimizer = mc.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-2)
        hugging_face_trainer(model, optimizer, folder).train(**options)
        return model

    model = fit(tmp_path)
    resumed = fit(tmp_path / "again", resume_from_checkpoint=str(tmp_path / "checkpoint-10"))
    assert_identical(resumed.state_dict(), model.state_dict())
    for layer in (module for module in model.modules() if hasattr(module, "lora_A")):
        a = layer.lora_A["default"].weight
        assert_close(a @ a.T, torch.eye(2))
        assert layer.lora_B["default"].weight.abs().max() > 1e-2


def test_the_hugging_face_trainers_own_optimizer_is_refused(tmp_path):
    with pytest.raises(RuntimeError, match="Wrap the optimizer"):
        hugging_face_trainer(language_model(), None, tmp_path).train()


@every_optimizer
def test_a_compiled_model_trains_as_the_eager_one_does(name):
    eager, model = network(), network()
    train(eager, OPTIMIZERS[name](eager.parameters()), range(6))
    train(torch.compile(model), OPTIMIZERS[name](model.parameters()), range(6))
    assert_close(model.state_dict(), eager.state_dict(), rtol=0, atol=1e-4)


def test_atlas_sees_one_dropout_and_one_batch_in_both_passes_of_a_compiled_model():
    model = nn.Sequential(nn.Linear(4, 32), nn.BatchNorm1d(32), nn.Dropout())
    compiled, x, masks = torch.compile(model), torch.randn(8, 4), []
    opt = mc.Atlas(model.parameters(), total_steps=20)

    def closure():
        opt.zero_grad()
        output = compiled(x)
        masks.append(output == 0)
        loss = output.square().mean()
        loss.backward()
        return loss

    for _ in range(4):
        expected = copy.deepcopy(model)
        expected(x)
        opt.step(closure)
        assert_close(dict(model.named_buffers()), dict(expected.named_buffers()))
    assert_identical(masks[0::2], masks[1::2])
    assert not torch.equal(masks[2], masks[4])
