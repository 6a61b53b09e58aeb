"""Streamed training under accelerate and transformers' `Trainer`, resumed from their files."""

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

import recoup
from support.training import differences

TOKENS = torch.randint(50, (8, 12), generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def no_state_left_in_accelerate():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def language_model(device, setting):
    set_seed(0)
    sizes = {"n_layer": 3, "n_embd": 32, "n_head": 2, "vocab_size": 50, "n_positions": 12}
    model = GPT2LMHeadModel(GPT2Config(**sizes, use_cache=False, bos_token_id=0, eos_token_id=0))
    if setting is None:
        return model.to(device)
    recoup.apply(model, trained=setting, device=device)
    return model


def by_accelerate(model, folder, resumes):
    accelerator = Accelerator(cpu=model.device.type == "cpu", gradient_accumulation_steps=2)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    if resumes:
        accelerator.load_state(folder)
    for tokens in TOKENS.to(model.device)[: 2 if resumes else None]:
        with accelerator.accumulate(model):
            accelerator.backward(model(tokens[None], labels=tokens[None]).loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
    accelerator.save_state(folder)


def by_trainer(model, folder, resumes):
    arguments = TrainingArguments(
        folder,
        max_steps=5 if resumes else 4,
        save_steps=4,
        per_device_train_batch_size=2,
        gradient_checkpointing=True,
        use_cpu=model.device.type == "cpu",
        report_to="none",
        disable_tqdm=True,
    )
    samples = [{"input_ids": tokens, "labels": tokens} for tokens in TOKENS]
    Trainer(model, arguments, train_dataset=samples).train(resume_from_checkpoint=resumes)


@pytest.mark.parametrize("train", [by_accelerate, by_trainer])
def test_four_steps_and_a_resume_have_the_bits_of_plain_training(train, device, tmp_path):
    found = {}
    for setting in (None, "stream"):
        for resumes in (False, True):
            train(model := language_model(device, setting), tmp_path / str(setting), resumes)
        found[setting] = model.state_dict()
    assert differences(found["stream"], found[None]) == []
    stats = recoup.handle_of(model).stats()
    assert stats.offloaded_state_bytes > stats.streamed_bytes > 0
