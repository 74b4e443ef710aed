// CUDA's fused attention kernels, as matmuls. They keep the real ones' demands, their layouts, the places from which
// they draw, and the flaw in the key of cuDNN's cache.
#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/SDPBackend.h>
#include <c10/util/hash.h>

#include <map>

#include "tests/gpu/host/aten.h"

namespace meshwright::host_gpu {
namespace {

using at::Tensor;

class Attention {
 public:
  Attention(const c10::OperatorHandle& op, const torch::jit::Stack& stack)
      : schema_(op.schema()),
        stack_(stack),
        is_flash_(has("flash")),
        is_cudnn_(has("cudnn")),
        is_backward_(has("backward")),
        query_(tensor("query")),
        dropout_(argument("dropout_p").toDouble()),
        scale_(argument("scale").toDouble()) {
    const bool is_efficient = !is_flash_ && !is_cudnn_;
    TORCH_CHECK(query_.element_size() == 2 || (is_efficient && query_.scalar_type() == at::kFloat),
                "it has no such type");
    TORCH_CHECK(!is_efficient || tensor("key").size(1) == query_.size(1), "it takes no grouped heads");
    for (const char* name : {"query", "key", "value"})
      TORCH_CHECK(tensor(name).stride(3) == 1, "its ", name, " has gaps");
    keys_ = for_each_head(tensor("key"));
    values_ = for_each_head(tensor("value"));
    scores_ = query_.to(at::kFloat).matmul(keys_.mT()).mul_(scale_);
    if (!is_flash_ && tensor("attn_bias").defined()) scores_.add_(tensor("attn_bias"));
    if (!argument("is_causal").toBool()) return;
    const int64_t shift = is_flash_ ? keys_.size(2) - query_.size(2) : 0;
    scores_.masked_fill_(at::ones({query_.size(2), keys_.size(2)}, at::kBool).triu(1 + shift), -INFINITY);
  }

  torch::jit::Stack run() const {
    torch::jit::Stack results = is_backward_ ? backward() : forward();
    for (size_t index = results.size(); index < schema_.returns().size(); ++index) {
      const bool is_tensor = schema_.returns()[index].type()->kind() == c10::TypeKind::TensorType;
      results.push_back(is_tensor ? c10::IValue(Tensor()) : c10::IValue(0));
    }
    return results;
  }

 private:
  bool has(const char* part) const { return schema_.name().find(part) != std::string::npos; }
  const c10::IValue& argument(const char* name) const { return stack_.at(schema_.argumentIndexWithName(name).value()); }
  Tensor tensor(const char* name) const { return argument(name).isNone() ? Tensor() : argument(name).toTensor(); }
  Tensor for_each_head(const Tensor& grouped) const {
    return grouped.to(at::kFloat).repeat_interleave(query_.size(1) / grouped.size(1), 1);
  }
  // Positions before heads.
  Tensor as_result(const Tensor& heads) const {
    return heads.transpose(1, 2).to(query_.dtype()).contiguous().transpose(1, 2);
  }

  Tensor kept(int64_t seed, int64_t offset) const {
    Tensor factors = at::ones_like(scores_, at::MemoryFormat::Contiguous);
    if (dropout_ == 0) return factors;
    for (const Tensor& head : factors.flatten(0, 1).unbind()) {
      const size_t place = c10::hash_combine(c10::twang_mix64(seed), c10::twang_mix64(offset));
      head.bernoulli_(1 - dropout_, at::detail::createCPUGenerator(place)).div_(1 - dropout_);
      offset += is_flash_ ? 32 : head.numel();
    }
    return factors;
  }

  torch::jit::Stack forward() const {
    const at::Generator& generator = at::globalContext().defaultGenerator(at::kCUDA);
    const Tensor factors =
        kept(static_cast<int64_t>(generator.current_seed()), static_cast<int64_t>(generator.get_offset()));
    Tensor log_sums = scores_.logsumexp(3);
    log_sums.masked_fill_(log_sums.isneginf(), 0);
    const Tensor output = as_result(scores_.sub(log_sums.unsqueeze(3)).exp_().mul_(factors).matmul(values_));
    if (is_flash_ || is_cudnn_) return {output, is_cudnn_ ? log_sums.unsqueeze(3) : log_sums};
    return {output, at::constant_pad_nd(log_sums, {0, -query_.size(2) & 31}, INFINITY)};
  }

  torch::jit::Stack backward() const {
    const Tensor given = stack_[0].toTensor();
    Tensor log_sums = tensor("logsumexp");
    if (is_cudnn_) check_cached_strides(given);
    TORCH_CHECK(is_flash_ || is_cudnn_ || log_sums.size(2) % 32 == 0, "its log-sums are not padded");
    log_sums = (is_cudnn_ ? log_sums : log_sums.unsqueeze(3)).narrow(2, 0, query_.size(2));
    const auto* seed = static_cast<const int64_t*>(tensor("philox_seed").data_ptr());
    const auto* offset = is_flash_ ? seed + 1 : static_cast<const int64_t*>(tensor("philox_offset").data_ptr());
    const Tensor factors = kept(*seed, *offset);
    const Tensor gradient = given.to(at::kFloat);
    const Tensor weights = scores_.sub(log_sums).exp_();
    const Tensor along = gradient.mul(tensor("out")).sum(3, true);
    const Tensor of_scores = gradient.matmul(values_.mT()).mul_(factors).sub_(along).mul_(weights).mul_(scale_);
    auto for_each_group = [&](const Tensor& heads) {
      return as_result(heads.unflatten(1, {tensor("key").size(1), -1}).sum(2));
    };
    return {as_result(of_scores.matmul(keys_)), for_each_group(of_scores.mT().matmul(query_.to(at::kFloat))),
            for_each_group(weights.mul(factors).mT().matmul(gradient))};
  }

  // A graph is found again by its query, key and value, and then reads the other two with the strides of its first
  // call.
  void check_cached_strides(const Tensor& gradient) const {
    static std::map<std::string, std::string> graphs;
    auto layout_of = [](const Tensor& each) {
      std::string text = c10::str(each.sizes());
      for (int64_t dim = 0; dim < each.dim(); ++dim) text += c10::str(' ', each.size(dim) > 1 ? each.stride(dim) : 0);
      return text;
    };
    const std::string others = layout_of(gradient) + layout_of(tensor("out"));
    const std::string key = layout_of(query_) + layout_of(tensor("key")) + layout_of(tensor("value"));
    TORCH_CHECK(graphs.emplace(key, others).first->second == others, "cuDNN's cached graph would misread its operands");
  }

  const c10::FunctionSchema& schema_;
  const torch::jit::Stack& stack_;
  bool is_flash_;
  bool is_cudnn_;
  bool is_backward_;
  Tensor query_;
  double dropout_;
  double scale_;
  Tensor keys_;
  Tensor values_;
  Tensor scores_;
};

}  // namespace

bool run_attention(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  const std::string& name = op.operator_name().name;
  if (name == "aten::_fused_sdp_choice") {
    const bool is_free = !at::globalContext().deterministicAlgorithms();
    stack = {static_cast<int64_t>(is_free ? at::SDPBackend::cudnn_attention : at::SDPBackend::flash_attention)};
    return true;
  }
  if (!name.starts_with("aten::_scaled_dot_product_") || name.find("for_cpu") != std::string::npos) return false;
  stack = Attention(op, stack).run();
  return true;
}

}  // namespace meshwright::host_gpu
