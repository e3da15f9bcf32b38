#include "trainer/diagnose/tracer.h"

#include <ATen/SequenceNumber.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <torch/csrc/autograd/function.h>
#include <torch/library.h>

#include <algorithm>
#include <csignal>
#include <map>
#include <tuple>
#include <utility>

#include "trainer/diagnose/module_map.h"

namespace misstep {
namespace {

thread_local Tracer::State* active_trace = nullptr;

void trace_operation(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack);

/// A dispatch key of the tracer's own. Operations reach it only on a thread that includes it, so others pay nothing.
c10::DispatchKey tracing_key() {
  static const c10::DispatchKey kKey = [] {
    // Fake lies below autocast and autograd, where operations are those that really run. If LibTorch has a use for it,
    // the spare key above them still sees every call, under the names that the model used.
    const bool taken = c10::Dispatcher::singleton().hasBackendFallbackForDispatchKey(c10::DispatchKey::Fake);
    const c10::DispatchKey key = taken ? c10::DispatchKey::TESTING_ONLY_GenericMode : c10::DispatchKey::Fake;
    static auto* const library = new torch::Library(torch::Library::IMPL, "_", key, __FILE__, __LINE__);
    library->fallback(torch::CppFunction::makeFromBoxedFunction<&trace_operation>());
    return key;
  }();
  return kKey;
}

/// For the tracer's own operations, which nothing may trace, cast or record.
struct Untraced {
  c10::impl::ExcludeDispatchKeyGuard guard{c10::autocast_dispatch_keyset.add(tracing_key())};
  c10::AutoGradMode no_graph{false};
};

struct Operand {
  at::Tensor tensor;
  bool overwritten = false;  ///< Its old values are gone, and only its mark tells of them.
};

struct Operation {
  std::string_view name;
  std::vector<Operand> inputs;
  std::vector<at::Tensor> outputs;
  unsigned scalar_kinds = 0;
  bool is_view = false;

  [[nodiscard]] bool mentions(std::string_view part) const { return name.find(part) != std::string_view::npos; }
};

void for_each_tensor(const c10::IValue& value, const std::function<void(const at::Tensor&)>& visit) {
  if (value.isTensor() && holds_plain_numbers(value.toTensor())) visit(value.toTensor());
  if (!value.isList()) return;
  for (const c10::IValue& item : value.toListRef()) for_each_tensor(item, visit);
}

Operation read_arguments(const c10::FunctionSchema& schema, const torch::jit::Stack& stack) {
  Operation operation{schema.name()};
  const bool replaces = operation.name == "aten::copy_" || operation.name == "aten::fill_";
  auto value = stack.end() - std::ssize(schema.arguments());
  for (const c10::Argument& argument : schema.arguments()) {
    const bool written = argument.alias_info() != nullptr && argument.alias_info()->isWrite();
    operation.is_view = operation.is_view || (argument.alias_info() != nullptr && !written);
    if (value->isDouble()) operation.scalar_kinds |= nonfinite_kinds(value->toDouble());
    for_each_tensor(*value++, [&](const at::Tensor& tensor) {
      if (written) operation.outputs.push_back(tensor);
      if (!argument.is_out() && !(written && replaces)) operation.inputs.push_back({tensor, written});
    });
  }
  return operation;
}

/// Those that are new. A result that is one of the arguments is among the outputs already.
void read_results(const c10::FunctionSchema& schema, const torch::jit::Stack& stack, Operation& operation) {
  auto value = stack.end() - std::ssize(schema.returns());
  for (const c10::Argument& result : schema.returns()) {
    for_each_tensor(*value++, [&](const at::Tensor& tensor) {
      if (result.alias_info() == nullptr) operation.outputs.push_back(tensor);
    });
  }
}

std::int64_t newest_node() { return static_cast<std::int64_t>(at::sequence_number::peek()) - 1; }

}  // namespace

class Tracer::State {
 public:
  State(const std::vector<Parameter>& parameters, std::optional<std::int64_t> break_at)
      : modules_(parameters), break_at_(break_at), outer_(std::exchange(active_trace, this)) {}
  ~State() { active_trace = outer_; }
  State(const State&) = delete;
  State& operator=(const State&) = delete;

  void run(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack& stack) {
    Operation operation = read_arguments(op.schema(), stack);
    if (++ordinal_ == break_at_) std::raise(SIGTRAP);
    op.redispatchBoxed(keys, &stack);
    const Untraced own_work;
    if (operation.is_view || operation.mentions("::resize") || operation.name == "aten::set_") return;
    read_results(op.schema(), stack, operation);
    for (const at::Tensor& output : operation.outputs) {
      // Whatever was in the memory before must not be taken for somebody's result.
      if (operation.mentions("::empty") || operation.mentions("::new_empty")) {
        output.zero_();
      } else {
        inspect(operation, output);
      }
    }
    const bool casts = operation.name == "aten::_to_copy" && !operation.outputs.empty();
    for (const Operand& input : operation.inputs) {
      if (!backward_) modules_.note_read(input.tensor, casts ? operation.outputs[0] : at::Tensor(), now());
    }
  }

  void name_output(std::string_view module) { modules_.name_output(module, now()); }
  void begin_backward() { backward_ = true; }

  [[nodiscard]] std::optional<Culprit> blame(const at::Tensor& tensor) const {
    const Untraced own_work;
    if (nonfinite_kinds(tensor) == 0) return std::nullopt;
    const Mark* mark = mark_of(tensor);
    if (mark == nullptr) return Culprit{.backward = backward_, .inherited = true, .ordinal = ordinal_};
    Culprit culprit = mark->origin->culprit;
    culprit.module = modules_.module_at(mark->origin->moment);
    return culprit;
  }

 private:
  struct Origin {
    Culprit culprit;
    ModuleMap::Moment moment;
    bool deliberate = false;  ///< It only wrote an infinity that it was given, as for a mask.
    bool constant = false;    ///< It read nothing that is learned, as when a mask is made by a logarithm or a cast.
  };
  struct Mark {
    std::shared_ptr<const Origin> origin;
    unsigned kinds = 0;
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;  ///< Keeps its address from being used again.
  };
  /// Where the non-finite values among an operation's inputs come from.
  struct Causes {
    std::shared_ptr<const Origin> real;
    unsigned real_kinds = 0;
    unsigned deliberate_kinds = 0;
    bool inherited = false;
  };

  [[nodiscard]] ModuleMap::Moment now() const { return {ordinal_, newest_node()}; }

  /// Marks are on storage, so that views and saved tensors share them.
  [[nodiscard]] const Mark* mark_of(const at::Tensor& tensor) const {
    const auto found = marks_.find(tensor.storage().unsafeGetStorageImpl());
    return found != marks_.end() ? &found->second : nullptr;
  }

  void inspect(const Operation& operation, const at::Tensor& output) {
    if (!output.has_storage()) return;
    const c10::Storage& storage = output.storage();
    if (const unsigned kinds = nonfinite_kinds(output); kinds != 0) {
      marks_.insert_or_assign(storage.unsafeGetStorageImpl(),
                              Mark{explain(operation, kinds), kinds, storage.getWeakStorageImpl()});
    } else if (output.nbytes() >= storage.nbytes()) {
      marks_.erase(storage.unsafeGetStorageImpl());
    }
  }

  [[nodiscard]] Causes causes_of(const Operation& operation) const {
    // A NaN explains more than an infinity, and -inf may be a mask. Among equals, the earliest came first.
    const auto rank_of = [&](const Origin& origin, unsigned kinds) {
      return std::tuple(origin.culprit.backward != backward_, (kinds & kHasNan) == 0, kinds == kHasMinusInfinity,
                        origin.culprit.ordinal);
    };
    Causes causes{.deliberate_kinds = operation.scalar_kinds};
    for (const Operand& input : operation.inputs) {
      const Mark* mark = input.tensor.has_storage() ? mark_of(input.tensor) : nullptr;
      const unsigned kinds = !input.overwritten ? nonfinite_kinds(input.tensor) : mark != nullptr ? mark->kinds : 0;
      if (kinds == 0) continue;
      if (mark != nullptr && !mark->origin->deliberate) {
        if (causes.real && rank_of(*causes.real, causes.real_kinds) <= rank_of(*mark->origin, kinds)) continue;
        causes.real = mark->origin;
        causes.real_kinds = kinds;
      } else if (mark != nullptr || kinds == kHasMinusInfinity || input.tensor.dim() == 0) {
        causes.deliberate_kinds |= kinds;
      } else {
        causes.inherited = true;
      }
    }
    return causes;
  }

  [[nodiscard]] std::shared_ptr<const Origin> explain(const Operation& operation, unsigned kinds) const {
    const Causes causes = causes_of(operation);
    // The loss was finite, or there would be no backward pass to trace. So the forward pass's values did no harm there.
    const bool same_pass = causes.real && causes.real->culprit.backward == backward_;
    const bool masked_row = same_pass && causes.real->constant && causes.real_kinds == kHasMinusInfinity &&
                            (kinds & kHasNan) != 0 && operation.mentions("softmax");
    if (same_pass && !masked_row) return causes.real;

    Origin origin{{.op = std::string(operation.name),
                   .backward = backward_,
                   .fed_by = causes.real ? causes.real->culprit.op : "",
                   .inherited = causes.inherited,
                   .ordinal = ordinal_},
                  now()};
    origin.deliberate = !causes.real && !causes.inherited && (kinds & (kHasNan | ~causes.deliberate_kinds)) == 0;
    origin.constant = std::ranges::none_of(operation.inputs, [](auto& input) { return input.tensor.requires_grad(); });
    if (const auto node = backward_ ? torch::autograd::get_current_node() : nullptr) {
      constexpr std::string_view kNamespace = "torch::autograd::";
      const std::string name = node->name();
      origin.culprit.op += " in " + name.substr(name.starts_with(kNamespace) ? kNamespace.size() : 0);
      origin.moment = {.node = static_cast<std::int64_t>(node->sequence_nr())};
    }
    for (const Operand& input : operation.inputs) {
      if (!origin.deliberate && !input.overwritten) origin.culprit.inputs.push_back(range_of(input.tensor));
    }
    return std::make_shared<const Origin>(std::move(origin));
  }

  ModuleMap modules_;
  std::optional<std::int64_t> break_at_;
  State* outer_;
  c10::impl::IncludeDispatchKeyGuard traced_{tracing_key()};
  std::map<const c10::StorageImpl*, Mark> marks_;
  std::int64_t ordinal_ = 0;
  bool backward_ = false;
};

namespace {

void trace_operation(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  keys = keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, tracing_key());
  const c10::impl::ExcludeDispatchKeyGuard untraced(tracing_key());
  // A thread that inherits the key, as autograd's workers do, has no trace.
  if (active_trace == nullptr) return op.redispatchBoxed(keys, stack);
  active_trace->run(op, keys, *stack);
}

}  // namespace

Tracer::Tracer(const std::vector<Parameter>& parameters, std::optional<std::int64_t> break_at)
    : state_(std::make_unique<State>(parameters, break_at)) {}

Tracer::~Tracer() = default;

void Tracer::name_output(std::string_view module) { state_->name_output(module); }

void Tracer::begin_backward() { state_->begin_backward(); }

std::optional<Culprit> Tracer::blame(const at::Tensor& tensor) const { return state_->blame(tensor); }

}  // namespace misstep
