"""Hugging Face's Trainer, which finds the cluster as it would find a GPU."""

from jobs import launch

FINE_TUNES = """
import copy, peft, torch, transformers as hf

torch.manual_seed(0)
torch.set_num_threads(1)
sizes = dict(hidden_size=32, intermediate_size=64, num_hidden_layers=2, vocab_size=64)
base = hf.LlamaForCausalLM(hf.LlamaConfig(num_attention_heads=4, num_key_value_heads=2, **sizes))
adapters = peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")
lora = peft.get_peft_model(copy.deepcopy(base), adapters)

# Each row counts upwards, and is padded after a length of its own.
tokens = (torch.randint(64, (32, 1)) + torch.arange(12)) % 64
mask = torch.arange(12) < torch.randint(6, 12, (32, 1))
rows = [dict(input_ids=t, attention_mask=m.long(), labels=t.masked_fill(~m, -100)) for t, m in zip(tokens, mask)]

def fine_tune(model, use_cpu):
    settings = hf.TrainingArguments(
        "out", use_cpu=use_cpu, max_steps=12, per_device_train_batch_size=4, gradient_accumulation_steps=2,
        learning_rate=1e-2, logging_steps=1, save_steps=12, report_to=[], disable_tqdm=True)
    trainer = hf.Trainer(copy.deepcopy(model), settings, train_dataset=rows, eval_dataset=rows[:8])
    trainer.train()
    assert trainer.model.device.type == ("cpu" if use_cpu else "mesh")
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert losses[-1] < losses[0]
    losses.append(trainer.evaluate()["eval_loss"])
    text = trainer.model.generate(input_ids=tokens[:2, :4].to(settings.device), max_new_tokens=6, min_new_tokens=6)
    return torch.tensor(losses), text.tolist()

for model in (base, lora):
    (losses, text), (expected_losses, expected_text) = fine_tune(model, False), fine_tune(model, True)
    torch.testing.assert_close(losses, expected_losses, rtol=0, atol=1e-5)
    assert text == expected_text
"""


def test_a_full_and_a_lora_fine_tune_reach_the_cpus_loss_and_generate_its_tokens(script, tmp_path):
    report = launch("--nodes", 2, "--set", "parallel.data=2", script(FINE_TUNES), cwd=tmp_path).succeeded().report
    assert report["host_ops"] == report["unsplit_ops"] == {}
    # Each rank has half of the rows. Both fine-tunes pass each token forward and backward through the layers' matrices.
    tokens, layer_weights = 12 * 2 * 4 * 12, 2 * (3 * 32 * 32 + 3 * 32 * 64)
    assert all(rank["flops"] >= (6 + 4) * layer_weights * tokens / 2 for rank in report["ranks"])
    # Each kind of segment in training, evaluation and generation takes one, and no later step or token does.
    assert report["searches"] <= 2 * 18
