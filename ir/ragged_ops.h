#pragma once

// Ops on rows that come in groups or have lengths of their own. Where ATen's take offsets or lists, which hold for the
// whole only, these take a number for each row, and so any rows can be computed apart.
namespace meshwright::ops {

// (x, matrices, the group of each row of x, the group of each matrix): each row times the matrix of its group. A row
// whose group has no matrix gives zeros.
constexpr const char* kGroupedMatmul = "meshwright::grouped_matmul";
// (a, b, the group of each row of b, groups): for each of `groups`, the product of its columns of a and rows of b.
constexpr const char* kMatmulPerGroup = "meshwright::matmul_per_group";
// (log probabilities, padded targets, input lengths, target lengths, blank, zero_infinity): the loss of each sequence.
constexpr const char* kCtcLoss = "meshwright::ctc_loss";
// The same, with the gradient of the losses after the target lengths.
constexpr const char* kCtcLossBackward = "meshwright::ctc_loss_backward";

}  // namespace meshwright::ops
