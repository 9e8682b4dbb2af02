// The panel form, for larger M: vectors run across tokens, and the weights are read as stored.
#include <cstring>

#include "cpu/forms/slab.h"

namespace int8::cpu {
namespace {

// Tuned on Zen 5 with benchmarks/linear.py.
constexpr int64_t kTaskRows = 128;       // repays bringing a panel into L2
constexpr int64_t kShortRow = 2560;      // lets more leftover tokens stay in L1
constexpr int64_t kStagesPerThread = 2;  // of kLanes tokens, on their way into a panel

class Panel final : public Form {
 public:
  static bool suits(const Backend& backend, const Shape& /*shape*/, int64_t /*workers*/) {
    return backend.panel.max_tokens > 0;
  }
  static Tiling tiling(const Backend& backend, const Shape& shape) {
    return {kSlabBytes / shape.padded_k(), backend.panel.max_tokens, kLanes, kTaskRows,
            backend.panel.rows};
  }

  explicit Panel(const Call& call)
      : call_(call),
        kernels_(call.context.backend.panel),
        slab_(call, 1, 0),
        stages_(call.scratch.arrays<char>(kStagesPerThread * call.context.pool.threads * kLanes,
                                          slab_.row_bytes())),
        workspaces_(call.scratch.arrays<char>(call.plan.workers,
                                              call.plan.task_rows * 4 * call.shape.groups)) {}

  int64_t prepare(int64_t first, int64_t count) override {
    slab_.take(first, count);
    const bool ragged = count > kLanes && count % kLanes <= max_leftover_tokens();
    in_panels_ = ragged ? count - count % kLanes : count;
    // Few panels would leave threads idle, so their tokens are quantised singly, and interleaved
    // after.
    const bool singly = in_panels_ <= kStagesPerThread * slab_.workers() * kLanes;
    slab_.for_each_run(singly ? 1 : kLanes, [&](int64_t token, int64_t taken, int64_t worker) {
      if (token >= in_panels_) {
        for (int64_t i = 0; i < taken; ++i)
          slab_.prepare_dot(call_.context.backend.dot, token + i, worker);
        return;
      }
      const int64_t stage = singly ? token : worker * kLanes;
      for (int64_t i = 0; i < taken; ++i) slab_.quantize(token + i, worker, stages_[stage + i]);
      if (!singly) interleave(token, stage);
    });
    if (singly) {
      for_each_task(call_.context.pool, slab_.workers(), ceil_div(in_panels_, kLanes),
                    [&](int64_t task, int64_t) { interleave(task * kLanes, task * kLanes); });
    }
    return ceil_div(in_panels_, call_.plan.batch_tokens);
  }

  void multiply(const Task& task) const override {
    const Epilogue& epilogue = call_.problem.epilogue;
    const int64_t token = task.batch * call_.plan.batch_tokens;
    const Tokens tokens = panel_at(token);
    kernels_.multiply(task.rows, tokens, epilogue, workspaces_[task.worker], task.has_same_rows);
    if (token + tokens.count == in_panels_ && in_panels_ < slab_.count()) {
      call_.context.backend.dot.multiply(as_stripes(task.rows), slab_.tokens(in_panels_, kLanes),
                                         epilogue);
    }
  }

 private:
  // The last few tokens take the dot form, if they would leave most of a vector empty.
  [[nodiscard]] int64_t max_leftover_tokens() const {
    const int64_t most = kernels_.max_leftover_tokens;
    return (most + (call_.shape.padded_k() <= kShortRow ? most / 3 : 0)) /
           (call_.shape.groups > 1 ? 3 : 1);
  }

  [[nodiscard]] Tokens panel_at(int64_t token) const {
    return slab_.tokens(token, lesser(call_.plan.batch_tokens, in_panels_ - token));
  }

  void interleave(int64_t token, int64_t stage) const {
    char* codes = stages_[stage];
    const int64_t stride = stages_.stride();
    const int64_t count = lesser(kLanes, in_panels_ - token);
    std::memset(codes + count * stride, 0, (kLanes - count) * stride);
    const int64_t lane = token % call_.plan.batch_tokens;
    const int64_t width = round_up(panel_at(token - lane).count, kLanes);
    kernels_.interleave(codes, stride, round_up(call_.shape.k, kRowPadding), width,
                        slab_.row(token - lane) + 4 * lane);
  }

  const Call& call_;
  const PanelKernels& kernels_;
  Slab slab_;
  Arrays<char> stages_;
  Arrays<char> workspaces_;
  int64_t in_panels_ = 0;  // tokens
};

}  // namespace

constexpr FormType kPanelForm = form_type<Panel>("panel");

}  // namespace int8::cpu
