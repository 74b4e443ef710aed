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


POST_TRAINING = """
import datasets, tokenizers, torch, transformers as hf, trl

words = ["<pad>", "<end>", *"abcdefghijklmn"]
splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel(dict(zip(words, range(16))), "<pad>"))
splitter.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=splitter, pad_token="<pad>", eos_token="<end>")
torch.manual_seed(0)
torch.set_num_threads(1)
sizes = dict(hidden_size=16, intermediate_size=32, num_hidden_layers=1, vocab_size=16, initializer_range=0.5)
base = hf.LlamaForCausalLM(hf.LlamaConfig(num_attention_heads=2, pad_token_id=0, eos_token_id=1, **sizes))
base.save_pretrained("base")
texts = [" ".join(words[start : start + 3]) + " " for start in range(2, 10)]

# A device draws other numbers than the CPU, so both sample by the CPU's.
plain_multinomial = torch.multinomial
torch.multinomial = lambda odds, num_samples: plain_multinomial(odds.cpu(), num_samples).to(odds.device)

def post_train(name, columns, use_cpu, settings, **options):
    settings = getattr(trl, name + "Config")(
        "out", use_cpu=use_cpu, bf16=False, max_steps=3, per_device_train_batch_size=4, learning_rate=0.05, optim="sgd",
        logging_steps=1, save_strategy="no", report_to=[], disable_tqdm=True, **settings)
    rows = datasets.Dataset.from_dict(columns)
    trainer = getattr(trl, name + "Trainer")(
        "base", args=settings, train_dataset=rows, processing_class=tokenizer, **options)
    trainer.train()
    assert trainer.model.device.type == ("cpu" if use_cpu else "mesh")
    return torch.nn.utils.parameters_to_vector(trainer.model.parameters()).cpu()

def rewards(completion_ids, **_):
    return [float(sum(ids)) for ids in completion_ids]

for name, columns, settings, options in (
    ("SFT", {"text": texts}, {}, {}),
    ("DPO", {"prompt": texts, "chosen": texts[::-1], "rejected": texts}, {}, {}),
    ("GRPO", {"prompt": texts}, dict(num_generations=2, max_completion_length=3), {"reward_funcs": rewards}),
):
    got, expected = (post_train(name, columns, use_cpu, settings, **options) for use_cpu in (False, True))
    assert not expected.allclose(torch.nn.utils.parameters_to_vector(base.parameters()), atol=1e-3), name
    torch.testing.assert_close(got, expected, rtol=0, atol=1e-4, msg=lambda text: name + text)
"""


def test_trls_sft_dpo_and_grpo_reach_the_cpus_weights(script, tmp_path):
    launch("--nodes", 2, "--set", "parallel.data=2", script(POST_TRAINING), cwd=tmp_path).succeeded()
