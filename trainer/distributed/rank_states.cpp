#include "trainer/distributed/rank_states.h"

#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>

#include <string>

namespace misstep {
namespace {

/// Enough for a view of any type, of which a complex double is the widest.
constexpr std::size_t kViewAlignmentBytes = 16;

std::int64_t padded(std::size_t bytes) {
  return static_cast<std::int64_t>((bytes + kViewAlignmentBytes - 1) / kViewAlignmentBytes * kViewAlignmentBytes);
}

}  // namespace

RankStates::RankStates(const std::vector<Buffer>& buffers, Communicator& communicator, at::Device device)
    : buffers_(buffers), communicator_(communicator), offsets_{padded(sizeof(Counters))} {
  for (const Buffer& buffer : buffers) offsets_.push_back(offsets_.back() + padded(buffer.tensor.nbytes()));
  rows_ = at::zeros({communicator.size(), offsets_.back()}, at::device(device).dtype(at::kByte));
}

at::Tensor RankStates::buffer_in_row(int rank, std::size_t buffer) const {
  const at::Tensor& like = buffers_[buffer].tensor;
  return rows_[rank]
      .narrow(0, offsets_[buffer], static_cast<std::int64_t>(like.nbytes()))
      .view(like.scalar_type())
      .view(like.sizes());
}

void RankStates::gather(const kernels::GuardState& guard, const Progress& progress) {
  const int rank = communicator_.rank();
  Counters own{guard, progress};
  rows_.zero_();
  rows_[rank].narrow(0, 0, sizeof own).copy_(at::from_blob(&own, {sizeof own}, at::kByte));
  for (std::size_t i = 0; i < buffers_.size(); ++i) buffer_in_row(rank, i).copy_(buffers_[i].tensor.variable_data());
  // As integers added to zeros, the bits arrive unchanged.
  communicator_.all_reduce(rows_.view(at::kLong),
                           std::string(kPurpose) + " after window " + std::to_string(progress.window - 1))();
}

std::vector<RankState> RankStates::peers() const {
  std::vector<RankState> peers;
  for (int rank = 1; rank < communicator_.size(); ++rank) {
    Counters counters{};
    at::from_blob(&counters, {sizeof counters}, at::kByte).copy_(rows_[rank].narrow(0, 0, sizeof counters));
    RankState& peer = peers.emplace_back(RankState{.guard = counters.guard, .progress = counters.progress});
    for (std::size_t i = 0; i < buffers_.size(); ++i)
      peer.buffers["model." + buffers_[i].name] = buffer_in_row(rank, i);
  }
  return peers;
}

}  // namespace misstep
