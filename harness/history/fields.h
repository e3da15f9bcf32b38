#pragma once

// The keys of each event, once, for both the encoder and the decoder.

#include <concepts>
#include <type_traits>

#include "harness/history/codec.h"
#include "harness/history/events.h"

namespace misstep::history {

template <typename Type, typename Plain>
concept MaybeConst = std::same_as<std::remove_const_t<Type>, Plain>;

void fields(auto& field, MaybeConst<Ignore> auto& ignore) {
  field("source", ignore.source);
  field("property", ignore.property);
  field("reason", ignore.reason);
}

void fields(auto& field, MaybeConst<Summary> auto& summary) {
  field("norm", summary.norm);
  field("nonfinite", summary.nonfinite);
  field("digest", summary.digest);
  field("sketch", summary.sketch);
}

void fields(auto& field, MaybeConst<State> auto& state) {
  field("weights", state.weights);
  field("first_moment", state.first_moment);
  field("optimizer", state.optimizer);
  field("ema", state.ema);
  field("buffers", state.buffers);
  field("scale", state.scale);
  field("patience", state.patience);
}

void fields(auto& field, MaybeConst<Start> auto& event) {
  field("device", event.device);
  field("parameters", event.parameters);
  field("mixes_samples", event.mixes_samples);
  field("window", event.window);
  field("state", event.state);
  field("lane", event.lane);
  field("precision", event.precision);
  field("optimizer", event.optimizer);
  field("weight_decay", event.weight_decay);
  field("beta1", event.beta1);
  field("beta2", event.beta2);
  field("eps", event.eps);
  field("momentum", event.momentum);
  field("dampening", event.dampening);
  field("nesterov", event.nesterov);
  field("layout", event.layout);
  field("compiler", event.compiler);
  field("sharded", event.sharded);
  field("shares_data", event.shares_data);
  field("stepped_at", event.stepped_at);
}

void fields(auto& field, MaybeConst<Batch> auto& event) {
  field("batch", event.batch);
  field("samples", event.samples);
  field("units", event.units);
  field("data", event.data);
  field("scale", event.scale);
  field("epoch", event.epoch);
  field("lr", event.lr);
  field("scheduled_at", event.scheduled_at);
  field("random", event.random);
  field("position", event.position);
  field("rows", event.rows);
}

void fields(auto& field, MaybeConst<Forward> auto& event) {
  field("first_sample", event.first_sample);
  field("samples", event.samples);
  field("units", event.units);
  field("held_tensors", event.held_tensors);
  field("held_bytes", event.held_bytes);
  field("held_from", event.held_from);
  field("held_of_bytes", event.held_of_bytes);
  field("held_graphs", event.held_graphs);
  field("held_losses", event.held_losses);
  field("source", event.source);
}

void fields(auto& field, MaybeConst<Loss> auto& event) {
  field("value", event.value);
  field("precision", event.precision);
  field("noise", event.noise);
  field("units", event.units);
  field("weighted_units", event.weighted_units);
  field("source", event.source);
}

void fields(auto& field, MaybeConst<Backward> auto& event) {
  field("completed", event.completed);
  field("seed", event.seed);
  field("before", event.before);
  field("added", event.added);
  field("lane", event.lane);
  field("after", event.after);
  field("site", event.site);
  field("terms", event.terms);
  field("cleared_at", event.cleared_at);
  field("source", event.source);
  field("linear", event.linear);
  field("recomputed", event.recomputed);
  field("shard", event.shard);
  field("outlasted_clear", event.outlasted_clear);
}

void fields(auto& field, MaybeConst<OutOfMemory> auto& event) { field("phase", event.phase); }

void fields(auto& field, MaybeConst<Collective> auto& event) {
  field("op", event.op);
  field("purpose", event.purpose);
  field("dtype", event.dtype);
  field("count", event.count);
  field("source", event.source);
  field("ranks", event.ranks);
  field("peer", event.peer);
  field("awaits", event.awaits);
}

void fields(auto& field, MaybeConst<Gradient> auto& event) {
  field("sent", event.sent);
  field("held", event.held);
  field("lane", event.lane);
  field("source", event.source);
  field("scale", event.scale);
  field("scaler", event.scaler);
  field("scaler_made_at", event.scaler_made_at);
  field("optimizer", event.optimizer);
  field("buffered", event.buffered);
  field("shard", event.shard);
}

void fields(auto& field, MaybeConst<WindowEnd> auto& event) {
  field("multiplier", event.multiplier);
  field("clip", event.clip);
  field("lr", event.lr);
  field("peak_bytes", event.peak_bytes);
  field("host_syncs", event.host_syncs);
  field("state", event.state);
  field("lane", event.lane);
  field("changed", event.changed);
}

void fields(auto& field, MaybeConst<FaultFired> auto& event) {
  field("index", event.index);
  field("kind", event.kind);
  field("batch", event.batch);
  field("state", event.state);
}

void fields(auto& field, MaybeConst<NonFinite> auto& event) {
  field("batch", event.batch);
  field("phase", event.phase);
  field("module", event.module);
  field("op", event.op);
  field("source", event.source);
  field("injected", event.injected);
}

void fields(auto& field, MaybeConst<WeightsSaved> auto& save) {
  field("batch", save.batch);
  field("evaluations", save.evaluations);
  field("site", save.site);
  field("earlier", save.earlier);
  field("intact", save.intact);
  field("in_place", save.in_place);
  field("displaces", save.displaces);
  field("left", save.left);
}

void fields(auto& field, MaybeConst<Checkpoint> auto& event) {
  field("saved", event.saved);
  field("nonfinite", event.nonfinite);
  field("source", event.source);
  field("replaces", event.replaces);
  field("kept", event.kept);
  field("weights", event.weights);
  field("copy", event.copy);
}

void fields(auto& field, MaybeConst<Evaluation> auto& event) {
  field("samples", event.samples);
  field("accuracy", event.accuracy);
}

void fields(auto& field, MaybeConst<StaleState> auto& state) {
  field("taken_after", state.taken_after);
  field("used_after", state.used_after);
  field("source", state.source);
}

void fields(auto& field, MaybeConst<End> auto& event) {
  field("ending", event.ending);
  field("reason", event.reason);
  field("peak_bytes", event.peak_bytes);
  field("cut", event.cut);
  field("source", event.source);
  field("redirected", event.redirected);
  field("joins", event.joins);
  field("catches_sigterm", event.catches_sigterm);
  field("allocator", event.allocator);
  field("epoch_batches", event.epoch_batches);
  field("follows_loader", event.follows_loader);
  field("stale_state", event.stale_state);
}

void fields(auto& field, MaybeConst<Launch> auto& event) { field("reference", event.reference); }

void fields(auto& field, MaybeConst<Clip> auto& event) {
  field("lane", event.lane);
  field("before", event.before);
  field("after", event.after);
  field("by_norm", event.by_norm);
  field("limit", event.limit);
  field("source", event.source);
  field("shard", event.shard);
}

void fields(auto& field, MaybeConst<Parameters> auto& event) {
  field("names", event.names);
  field("count", event.count);
  field("precision", event.precision);
  field("in_model", event.in_model);
  field("training", event.training);
  field("optimizers", event.optimizers);
  field("listed", event.listed);
  field("gradients", event.gradients);
  field("nonzero", event.nonzero);
  field("calls", event.calls);
  field("steps", event.steps);
  field("resets", event.resets);
  field("moved", event.moved);
  field("zeros", event.zeros);
  field("behind", event.behind);
  field("source", event.source);
}

void fields(auto& field, MaybeConst<Mode> auto& event) {
  field("batch", event.batch);
  field("site", event.site);
  field("training", event.training);
  field("dropout", event.dropout);
  field("batch_norm", event.batch_norm);
  field("trainable", event.trainable);
  field("after_evaluation", event.after_evaluation);
  field("source", event.source);
}

void fields(auto& field, MaybeConst<Metric> auto& event) {
  field("batch", event.batch);
  field("value", event.value);
  field("has_loss", event.has_loss);
  field("dropout", event.dropout);
  field("batch_norm", event.batch_norm);
  field("source", event.source);
  field("units", event.units);
}

void fields(auto& field, MaybeConst<LoaderPass> auto& event) {
  field("batch", event.batch);
  field("series", event.series);
  field("size", event.size);
  field("batch_size", event.batch_size);
  field("workers", event.workers);
  field("complete", event.complete);
  field("shuffles", event.shuffles);
  field("replacement", event.replacement);
  field("shards", event.shards);
  field("indices", event.indices);
  field("rows", event.rows);
  field("draws", event.draws);
  field("shortened", event.shortened);
  field("source", event.source);
}

}  // namespace misstep::history
