// Attention over sequences of different lengths, tile by tile. It computes no tile that is masked throughout.
//
// Its operands are [rows, heads, width]. Query t attends to the `longest - slack[t]` keys from `first[t]` on. No tile
// is larger than those that operands of zeros give, so the scratch memory that is measured with zeros is enough for any
// data. With dropout, `streams` has a random number for each row and head, from which and a key's index its draw
// follows.
#include <ATen/OpMathType.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>
#include <torch/library.h>

namespace meshwright {
namespace {

using at::Tensor;

constexpr int64_t kMostTileRows = 128;
constexpr int64_t kMostTileKeys = 512;

struct Span {
  int64_t begin = 0;
  int64_t end = 0;

  Tensor of(const Tensor& all) const { return all.slice(0, begin, end); }
};

// Numbers below 2^32, mixed by shifts and by odd factors that are too small to overflow.
Tensor scrambled(const Tensor& bits) {
  for (const int64_t factor : {0x45d9f3b, 0x2c1b3c6d, 0x297a2d39})
    bits.bitwise_xor_(bits.bitwise_right_shift(15)).mul_(factor).bitwise_and_(UINT32_MAX);
  return bits;
}

struct Tiling {
  const Tensor& query;
  const Tensor& key;
  const Tensor& first;
  const Tensor& slack;
  const std::optional<Tensor>& streams;
  int64_t longest;
  double scale;
  double softcap;
  double dropout;
  at::TensorOptions wide = query.options().dtype(at::toOpMathType(query.scalar_type()));

  // A tile of an operand with the query's heads, as [key heads, heads of each, rows, ...]. For a key that second size
  // is 1.
  Tensor by_head(const Tensor& all, Span rows) const {
    return rows.of(all).unflatten(1, {key.size(1), -1}).movedim(0, 2);
  }
  Tensor widened(const Tensor& all, Span rows) const { return by_head(all, rows).to(wide).contiguous(); }

  // Calls `visit` with each stretch of queries, and the keys that any of them attends to. No stretch joins two
  // sequences, so an infinity in one cannot spoil another.
  template <class Visit>
  void for_each_stretch(Visit visit) const {
    const Tensor first_here = first.cpu();
    const Tensor slack_here = slack.cpu();
    auto keys_of = [firsts = first_here.accessor<int64_t, 1>(), slacks = slack_here.accessor<int64_t, 1>(),
                    this](int64_t row) {
      return Span{std::max<int64_t>(firsts[row], 0), std::min(firsts[row] + longest - slacks[row], key.size(0))};
    };
    for (Span rows; rows.end < query.size(0); rows.begin = rows.end) {
      Span keys = keys_of(rows.end++);
      if (keys.begin >= keys.end) continue;
      for (; rows.end < std::min(query.size(0), rows.begin + kMostTileRows); ++rows.end) {
        const Span next = keys_of(rows.end);
        if (next.begin >= std::min(next.end, keys.end) || next.begin < keys.begin) break;
        keys.end = std::max(keys.end, next.end);
      }
      visit(rows, keys);
    }
  }

  std::vector<Span> tiles_of(Span keys) const {
    std::vector<Span> tiles;
    const int64_t step = std::min(longest, kMostTileKeys);
    for (int64_t begin = keys.begin; begin < keys.end; begin += step)
      tiles.push_back({begin, std::min(begin + step, keys.end)});
    return tiles;
  }

  Tensor indices(Span keys) const { return at::arange(keys.begin, keys.end, first.options()); }

  Tensor scores(const Tensor& queries, Span keys) const {
    Tensor products = queries.matmul(widened(key, keys).mT()).mul_(scale);
    return softcap > 0 ? products.div_(softcap).tanh_().mul_(softcap) : products;
  }

  Tensor masked(Span rows, Span keys) const {
    const Tensor places = indices(keys) - rows.of(first).unsqueeze(1);
    return (places < 0).logical_or_(places + rows.of(slack).unsqueeze(1) >= longest);
  }

  // Zero where a weight is dropped, and elsewhere the factor that makes up for it.
  Tensor kept(Span rows, Span keys) const {
    const Tensor draws = scrambled(by_head(streams.value(), rows).unsqueeze(3).bitwise_xor(scrambled(indices(keys))));
    return (draws >= static_cast<int64_t>(dropout * 0x1p32)).to(wide).mul_(dropout < 1 ? 1 / (1 - dropout) : 0);
  }
};

// Also gives the logarithm of each softmax's divisor. A query without keys gives zeros.
std::tuple<Tensor, Tensor> packed_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                                            const Tensor& first, const Tensor& slack,
                                            const std::optional<Tensor>& streams, int64_t longest, double scale,
                                            double softcap, double dropout) {
  const Tiling tiling{query, key, first, slack, streams, longest, scale, softcap, dropout};
  const Tensor output = at::zeros({query.size(0), query.size(1), value.size(2)}, query.options());
  const Tensor log_sums = at::full({query.size(0), query.size(1)}, -INFINITY, tiling.wide);
  tiling.for_each_stretch([&](Span rows, Span all_keys) {
    const Tensor queries = tiling.widened(query, rows);
    const Tensor log_sum = tiling.by_head(log_sums, rows).unsqueeze(3);
    const Tensor sum = at::zeros(tiling.by_head(output, rows).sizes(), tiling.wide);
    for (const Span keys : tiling.tiles_of(all_keys)) {
      const Tensor weights = tiling.scores(queries, keys).masked_fill_(tiling.masked(rows, keys), -INFINITY);
      const Tensor most = weights.amax(3, true).maximum(log_sum).nan_to_num_(NAN, INFINITY, 0);
      const Tensor earlier = (log_sum - most).exp_();
      const Tensor divisor = weights.sub_(most).exp_().sum(3, true).add_(earlier);
      if (dropout > 0) weights.mul_(tiling.kept(rows, keys));
      log_sum.copy_(divisor.log().add_(most));
      sum.mul_(earlier).add_(weights.matmul(tiling.widened(value, keys))).div_(divisor.clamp_min_(1));
    }
    tiling.by_head(output, rows).copy_(sum);
  });
  return {output, log_sums};
}

// `offsets` are the sums of the output times its gradient, less the gradients of `log_sums`.
std::tuple<Tensor, Tensor, Tensor> packed_attention_backward(const Tensor& query, const Tensor& key,
                                                             const Tensor& value, const Tensor& first,
                                                             const Tensor& slack, const std::optional<Tensor>& streams,
                                                             int64_t longest, double scale, double softcap,
                                                             double dropout, const Tensor& log_sums,
                                                             const Tensor& offsets, const Tensor& gradient) {
  const Tiling tiling{query, key, first, slack, streams, longest, scale, softcap, dropout};
  const Tensor of_query = at::zeros(query.sizes(), tiling.wide);
  const Tensor of_key = at::zeros(key.sizes(), tiling.wide);
  const Tensor of_value = at::zeros(value.sizes(), tiling.wide);
  tiling.for_each_stretch([&](Span rows, Span all_keys) {
    const Tensor queries = tiling.widened(query, rows);
    const Tensor gradients = tiling.widened(gradient, rows);
    for (const Span keys : tiling.tiles_of(all_keys)) {
      const Tensor scores = tiling.scores(queries, keys);
      const Tensor weights =
          (scores - tiling.by_head(log_sums, rows).unsqueeze(3)).exp_().masked_fill_(tiling.masked(rows, keys), 0);
      const Tensor dropped = dropout > 0 ? tiling.kept(rows, keys).mul_(weights) : weights;
      tiling.by_head(of_value, keys).add_(dropped.mT().matmul(gradients).sum(1, true));
      const Tensor slopes = gradients.matmul(tiling.widened(value, keys).mT()).mul_(dropped);
      slopes.addcmul_(weights, tiling.by_head(offsets, rows).unsqueeze(3), -1).mul_(scale);
      if (softcap > 0) slopes.mul_(scores.div_(softcap).square_().neg_().add_(1));
      tiling.by_head(of_query, rows).add_(slopes.matmul(tiling.widened(key, keys)));
      tiling.by_head(of_key, keys).add_(slopes.mT().matmul(queries).sum(1, true));
    }
  });
  return {of_query.to(query.dtype()), of_key.to(key.dtype()), of_value.to(value.dtype())};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(meshwright, library) {
  library.def("packed_attention", packed_attention);
  library.def("packed_attention_backward", packed_attention_backward);
}

}  // namespace meshwright
