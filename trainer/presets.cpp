#include "trainer/presets.h"

#include <algorithm>
#include <array>
#include <stdexcept>
#include <string>

namespace misstep {
namespace {

void safe(Policy& /*policy*/) {}

void pytorch(Policy& policy) {
  policy.scaler->min.reset();
  policy.bad_loss = BadLoss::backward;
  policy.patience.reset();
  policy.bad_grads = policy.precision == Precision::fp16 ? BadGrads::skip : BadGrads::apply;
  policy.normalise = Normalise::fixed;
  policy.tail = Tail::leak;
  policy.on_skip = {OnSkipPolicy::Schedule::advance, OnSkipPolicy::Buffers::keep};
  policy.clip_norm.reset();
  policy.agreement = Agreement::implicit;
  policy.replica_check.reset();
  policy.oom = Oom::stop;
}

void speechbrain(Policy& policy) {
  pytorch(policy);
  policy.patience = {3, PatiencePolicy::Counts::loss, PatiencePolicy::Reset::epoch};
  policy.tail = Tail::drop;
  policy.clip_norm = 5;
}

void lightning(Policy& policy) {
  pytorch(policy);
  policy.tail = Tail::step;
}

void huggingface(Policy& policy) {
  lightning(policy);
  policy.normalise = Normalise::units;
  policy.clip_norm = 1;
}

void deepspeed(Policy& policy) {
  pytorch(policy);
  policy.scaler = {.interval = 1000,
                   .delay = 1,
                   .hysteresis = 2,
                   .min = 1,
                   .at_min = ScalerPolicy::AtMin::stop,
                   .refuse_infinite = false};
  policy.bad_grads = policy.precision == Precision::fp32 ? BadGrads::apply : BadGrads::skip;
  policy.tail = Tail::span;
  policy.on_skip.schedule = OnSkipPolicy::Schedule::hold;
  policy.clip_norm = 1;
  policy.agreement = Agreement::vote;
}

void megatron(Policy& policy) {
  deepspeed(policy);
  policy.scaler = {.initial = 0x1p32, .interval = 1000, .hysteresis = 2, .min = 1, .refuse_infinite = false};
  if (policy.precision == Precision::fp16) return;
  policy.patience = {0, PatiencePolicy::Counts::loss, PatiencePolicy::Reset::never};
  policy.bad_grads = BadGrads::stop;
}

void fairseq(Policy& policy) {
  pytorch(policy);
  // Its default --fp16-scale-window counts the batches of all ranks.
  constexpr std::int64_t kScaleWindowBatches = 16384;
  const auto interval = std::max<std::int64_t>(1, kScaleWindowBatches / policy.ranks / policy.accumulation);
  policy.scaler = {.initial = 128,
                   .interval = static_cast<int>(interval),
                   .min = 1e-4,
                   .at_min = ScalerPolicy::AtMin::stop,
                   .refuse_infinite = false};
  policy.bad_grads = policy.precision == Precision::fp16 ? BadGrads::skip : BadGrads::stop;
  policy.normalise = Normalise::units;
  policy.tail = Tail::step;
  policy.on_skip.schedule = OnSkipPolicy::Schedule::hold;
  policy.oom = Oom::drop_window;
}

constexpr std::array kPresets{
    Preset{"safe", "Survives what it can and otherwise stops with a reason. The default.", safe},
    Preset{"pytorch", "The mixed-precision recipe of PyTorch 2.10, under DistributedDataParallel.", pytorch},
    Preset{"speechbrain", "Brain.fit of SpeechBrain 1.1.0.", speechbrain},
    Preset{"lightning", "The Trainer of Lightning 2.6.6, with automatic optimization.", lightning},
    Preset{"huggingface", "The Trainer of Transformers 5.17.0, with fused AdamW.", huggingface},
    Preset{"deepspeed", "The engine of DeepSpeed 0.19.6 under ZeRO stage 1 or 2.", deepspeed},
    Preset{"megatron", "The training step of Megatron-Core 0.20.0.", megatron},
    Preset{"fairseq", "The Trainer of fairseq 0.12.2, with --fp16.", fairseq},
};

}  // namespace

std::span<const Preset> presets() { return kPresets; }

Policy preset(std::string_view name, Precision precision, std::int64_t accumulation, int ranks) {
  const auto* found = std::ranges::find(kPresets, name, &Preset::name);
  if (found == kPresets.end()) throw std::invalid_argument("unknown preset \"" + std::string(name) + "\"");
  if (accumulation < 1 || ranks < 1) throw std::invalid_argument("accumulation and ranks must be at least 1");
  Policy policy{.precision = precision, .accumulation = accumulation, .ranks = ranks};
  found->adjust(policy);
  return policy;
}

}  // namespace misstep
