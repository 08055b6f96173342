// The Paddle custom operators: translates tensors and calls the C ABI. No arithmetic, no CUDA
// headers.
//
// Only the first input of an operator is declared in-place. Paddle refuses a declared write to a
// Parameter or its gradient even under no_grad, and declared lists cost five times as much.
// Paddle hands over a copy of a strided tensor, so the caller must pass contiguous ones.
#include <stdexcept>
#include <vector>

#include "declared.h"
#include "parameters.h"
#include "twinstep_average.h"
#include "twinstep_fp8.h"
#include "twinstep_matrix.h"

namespace {

void GradNorm(Tensor& workspace, const Tensors& grads, const Tensor& sums, const Tensor& norms,
              const Numbers& numbers) {
  catching([&] {
    const Views views(grads);
    const ts_pass pass = Call(workspace, numbers, 2).pass(views, sums, norms);
    check(ts_grad_norm(&pass, as_double(numbers[0])));
  });
}

// With HeldViews it clips the gradients of the parameters that `grads` hold.
template <class Grads>
void Clip(Tensor& workspace, const Tensors& grads, const Tensor& sums, const Tensor& norms,
          const OptionalTensor& alarm, const Numbers& numbers) {
  catching([&] {
    Grads views(grads);
    if constexpr (!std::is_same_v<Grads, Views>) {
      if (!views.sparse.empty()) throw std::invalid_argument("a gradient is not dense");
    }
    clip(workspace, views, sums, norms, alarm, numbers);
    if (numbers[5] & TS_APPLY) views.mark_written();
  });
}

void Unscale(Tensor& workspace, const Tensors& grads, const Tensor& sums, const Tensor& norms,
             const OptionalTensor& scale, const Tensor& verdict, const Numbers& numbers) {
  catching([&] {
    const Views views(grads);
    const ts_pass pass = Call(workspace, numbers, 1).pass(views, sums, norms);
    check(ts_unscale(&pass, view(scale), view(verdict)));
    if (pass.phases & TS_MEASURE) views.mark_written();
  });
}

void Hold(Tensor& key, const Tensors& tensors, const Numbers&) {
  catching([&] { Handles::hold(key, tensors); });
}

void HoldParameters(Tensor& key, const Tensors& params, const Numbers&) {
  catching([&] { Held<Parameter>::hold(key, params); });
}

// Counts the references to each tensor's contents and memory, which Python cannot see.
void CountHolders(Tensor& counts, const Tensors& tensors, const Numbers&) {
  catching([&] {
    const ts_tensor out = view(counts);
    if (out.device != TS_HOST || out.dtype != TS_INT64 || out.numel != int64_t(tensors.size())) {
      throw std::invalid_argument("counts must be int64 on the host, one for each tensor");
    }
    for (size_t i = 0; i < tensors.size(); ++i) {
      if (!tensors[i].is_dense_tensor()) throw std::invalid_argument("a tensor is not dense");
      const auto& contents = tensors[i].impl();
      const auto& memory = Protected::memory_of(static_cast<const phi::DenseTensor&>(*contents));
      static_cast<int64_t*>(out.data)[i] = contents.use_count() + memory.use_count();
    }
  });
}

// The rows of sparse gradients are counted anew in each step, so they get a workspace of their own.
void step(const Tensor& workspace, ts_step_args args, int64_t rule) {
  if (args.sparse_count == 0) return check(ts_step(&args, rule));
  int64_t words = 0;
  check(ts_step_words(&args, rule, &words));
  const Scratch scratch(workspace, args.pass.context.stream, words);
  args.pass.workspace = scratch;
  check(ts_step(&args, rule));
}

// Its numbers are the rule, scopes, seed, whether to mark the weights, stamp, alarm time and
// phases. With `Own` it steps the parameters that `weights` hold, each by its own gradient. `grads`
// then hold the optimizer's other parameters, which must have none.
template <bool Own>
void Step(Tensor& workspace, const Tensors& grads, const Tensor& sums, const Tensor& norms,
          const Tensors& weights, const Tensors& state, const Tensors& rates, const Tensor& plan,
          const Tensor& settings, const Tensor& counters, const OptionalTensor& scale,
          const OptionalTensor& found_inf, const OptionalTensor& verdict,
          const OptionalTensor& alarm, const OptionalTensor& notice, const OptionalTensor& present,
          const Numbers& numbers) {
  catching([&] {
    const Call call(workspace, numbers, 7);
    if (Own && ts_list(HeldViews<true>(grads)).size)
      throw std::invalid_argument("a gradient is new");
    std::conditional_t<Own, HeldViews<false>, Views> weight_views(weights);
    const std::conditional_t<Own, HeldViews<true>, GradientViews> grad_views(Own ? weights : grads);
    const Views rate_views(rates);
    thread_local std::vector<ts_tensor> storage;
    const HeldState state_views(state, storage);
    const ts_step_args args{call.pass(grad_views, sums, norms, alarm),
                            weight_views,
                            state_views,
                            rate_views,
                            view(plan),
                            view(settings),
                            view(counters),
                            view(scale),
                            view(found_inf),
                            view(verdict),
                            view(notice),
                            view(present),
                            numbers[1],
                            numbers[4],
                            numbers[2],
                            grad_views.sparse.data(),
                            static_cast<int64_t>(grad_views.sparse.size())};
    step(workspace, args, numbers[0]);
    if (numbers[3] && (call.phases() & TS_APPLY)) weight_views.mark_written();
  });
}

void MergeRows(Tensor& merged, const Tensor& grad, const Numbers& numbers) {
  catching([&] {
    const phi::SelectedRows* own = selected_rows(grad.impl().get());
    if (own == nullptr) throw std::invalid_argument("the gradient is no SelectedRows");
    const ts_context context = Call(merged, numbers, 0).context();
    const Scratch scratch(merged, context.stream, ts_merge_words(own->rows().size()));
    const ts_merge_args args{context,       scratch,      view(merged), view(own->value()),
                             rows_of(*own), own->height()};
    check(ts_merge_rows(&args));
  });
}

void Pack(Tensor& packed, const Tensors& arrays, const Numbers& numbers) {
  catching([&] {
    check(ts_pack(Call(packed, numbers, 1).context(), view(packed), Views(arrays), numbers[0]));
  });
}

void Unpack(Tensor& values, const Tensor& packed, const Numbers& numbers) {
  catching([&] {
    const ts_context context = Call(values, numbers, 3).context();
    check(ts_unpack(context, view(values), view(packed), numbers[0], numbers[1], numbers[2]));
  });
}

void UpdateScale(Tensor& state, const Tensor& scale, const OptionalTensor& notice,
                 const Numbers& numbers) {
  catching([&] {
    check(
        ts_update_scale(Call(state, numbers, 0).context(), view(state), view(scale), view(notice)));
  });
}

void Write(Tensor& target, const Tensor& values, const Numbers& numbers) {
  catching([&] {
    const ts_context context = Call(target, numbers, 1).context();
    check(ts_write(context, view(target), view(values), numbers[0]));
  });
}

// `weights` come from `hold_parameters`.
void Average(Tensor& workspace, const Tensors& weights, const Tensors& averages,
             const Tensors& masters, const Tensor& state, const OptionalTensor& decays,
             const OptionalTensor& outcome, const OptionalTensor& notice, const Numbers& numbers) {
  catching([&] {
    thread_local std::vector<ts_tensor> storage[2];
    const ts_context context = Call(workspace, numbers, 1).context();
    const HeldViews<false> weight_views(weights);
    const HeldState average_views(averages, storage[0]), master_views(masters, storage[1]);
    const ts_average_args args{context,       view(workspace), weight_views, average_views,
                               master_views,  view(state),     view(decays), numbers[0],
                               view(outcome), view(notice)};
    check(ts_average(&args));
  });
}

void Narrow(Tensor& narrow, const Tensor& values, const Numbers& numbers) {
  catching(
      [&] { check(ts_narrow(Call(narrow, numbers, 0).context(), view(narrow), view(values))); });
}

void Mix(Tensor& values, const OptionalTensor& norms, const OptionalTensor& product,
         const OptionalTensor& left, const OptionalTensor& right, const OptionalTensor& by_rows,
         const OptionalTensor& row_units, const OptionalTensor& by_columns,
         const OptionalTensor& column_units, const Numbers& numbers) {
  catching([&] {
    const ts_context context = Call(values, numbers, 3).context();
    const ts_operand rows{view(by_rows), view(row_units)};
    const ts_operand columns{view(by_columns), view(column_units)};
    const ts_mix_args args{context,
                           view(values),
                           view(norms),
                           view(product),
                           view(left),
                           view(right),
                           rows,
                           columns,
                           as_double(numbers[0]),
                           as_double(numbers[1]),
                           as_double(numbers[2])};
    check(ts_mix(&args));
  });
}

void Fp8ChooseScale(Tensor& chosen, const Tensor& values, const OptionalTensor& scale,
                    const Numbers& numbers) {
  catching([&] {
    const ts_context context = Call(chosen, numbers, 2).context();
    check(ts_fp8_choose_scale(context, view(chosen), view(values), view(scale), numbers[0],
                              numbers[1]));
  });
}

void Fp8Quantize(Tensor& used_scale, const Tensor& codes, const Tensor& values, const Tensor& scale,
                 const OptionalTensor& history, const OptionalTensor& spare,
                 const Numbers& numbers) {
  catching([&] {
    const ts_context context = Call(used_scale, numbers, 1).context();
    const ts_fp8_cast cast{context, view(values), view(codes), view(scale), numbers[0]};
    check(ts_fp8_quantize(&cast, view(used_scale), view(history), view(spare)));
  });
}

void Fp8Dequantize(Tensor& values, const Tensor& codes, const Tensor& scale,
                   const Numbers& numbers) {
  catching([&] {
    const ts_context context = Call(values, numbers, 1).context();
    const ts_fp8_cast cast{context, view(values), view(codes), view(scale), numbers[0]};
    check(ts_fp8_dequantize(&cast));
  });
}

void Fp8CastOperand(Tensor& inverse_scale, const OptionalTensor& codes,
                    const OptionalTensor& transposed, const Tensor& values, const Tensor& scale,
                    const OptionalTensor& history, const OptionalTensor& spare,
                    const Numbers& numbers) {
  catching([&] {
    const ts_context context = Call(inverse_scale, numbers, 1).context();
    const ts_fp8_cast cast{context, view(values), view(codes), view(scale), numbers[0]};
    const ts_fp8_operand operand{cast, view(transposed), view(inverse_scale), view(history),
                                 view(spare)};
    check(ts_fp8_cast_operand(&operand));
  });
}

void Fp8Widen(Tensor& values, const Tensor& codes, const Numbers& numbers) {
  catching([&] {
    const ts_context context = Call(values, numbers, 1).context();
    const ts_fp8_cast cast{context, view(values), view(codes), {}, numbers[0]};
    check(ts_fp8_widen(&cast));
  });
}

void Fp8Finish(Tensor& values, const Tensor& product, const Tensor& left, const Tensor& right,
               const OptionalTensor& bias, const Numbers& numbers) {
  catching([&] {
    const ts_context context = Call(left, numbers, 0).context();
    const ts_fp8_finish_args args{context,    view(values), view(product),
                                  view(left), view(right),  view(bias)};
    check(ts_fp8_finish(&args));
  });
}

void Fp8Collect(Tensor& amaxes, const Tensors& histories, const Tensors& spares,
                const Numbers& numbers) {
  catching([&] {
    const ts_context context = Call(amaxes, numbers, 0).context();
    check(ts_fp8_collect(context, view(amaxes), Views(histories), Views(spares)));
  });
}

void Fp8Update(Tensor& amaxes, const Tensors& histories, const Tensors& scales,
               const Tensor& recipes, const Numbers& numbers) {
  catching([&] {
    const ts_context context = Call(amaxes, numbers, 1).context();
    const Views history_views(histories), scale_views(scales);
    const ts_fp8_update_args args{context,     view(amaxes),  history_views,
                                  scale_views, view(recipes), numbers[0]};
    check(ts_fp8_update(&args));
    scale_views.mark_written();
  });
}

}  // namespace

#define TS_BUILD_OP(name, kernel, first, ...)   \
  PD_BUILD_OP(twinstep_##name)                  \
      .Inputs({first, __VA_ARGS__})             \
      .Outputs({first "Out"})                   \
      .Attrs({"numbers: std::vector<int64_t>"}) \
      .SetInplaceMap({{first, first "Out"}})    \
      .SetKernelFn(PD_KERNEL(kernel))

// No name may contain "_grad": Paddle takes that for the backward pass of another operator.
TS_BUILD_OP(norm, GradNorm, "Workspace", paddle::Vec("Grads"), "Sums", "Norms");
TS_BUILD_OP(clip, Clip<Views>, "Workspace", paddle::Vec("Grads"), "Sums", "Norms",
            paddle::Optional("Alarm"));
TS_BUILD_OP(clip_parameters, Clip<HeldViews<true>>, "Workspace", paddle::Vec("Parameters"), "Sums",
            "Norms", paddle::Optional("Alarm"));
TS_BUILD_OP(unscale, Unscale, "Workspace", paddle::Vec("Grads"), "Sums", "Norms",
            paddle::Optional("Scale"), "Verdict");
TS_BUILD_OP(hold, Hold, "Key", paddle::Vec("Tensors"));
TS_BUILD_OP(hold_parameters, HoldParameters, "Key", paddle::Vec("Parameters"));
TS_BUILD_OP(count_holders, CountHolders, "Counts", paddle::Vec("Tensors"));
#define TS_STEP_INPUTS                                                                      \
  paddle::Vec("Grads"), "Sums", "Norms", paddle::Vec("Weights"), paddle::Vec("State"),      \
      paddle::Vec("Rates"), "Plan", "Settings", "Counters", paddle::Optional("Scale"),      \
      paddle::Optional("FoundInf"), paddle::Optional("Verdict"), paddle::Optional("Alarm"), \
      paddle::Optional("Notice"), paddle::Optional("Present")
TS_BUILD_OP(step, Step<false>, "Workspace", TS_STEP_INPUTS);
TS_BUILD_OP(step_parameters, Step<true>, "Workspace", TS_STEP_INPUTS);
TS_BUILD_OP(merge_rows, MergeRows, "Merged", "Sparse");
TS_BUILD_OP(pack, Pack, "Packed", paddle::Vec("Arrays"));
TS_BUILD_OP(unpack, Unpack, "Values", "Packed");
TS_BUILD_OP(update_scale, UpdateScale, "State", "Scale", paddle::Optional("Notice"));
TS_BUILD_OP(write, Write, "Target", "Values");
TS_BUILD_OP(average, Average, "Workspace", paddle::Vec("Weights"), paddle::Vec("Averages"),
            paddle::Vec("Masters"), "State", paddle::Optional("Decays"),
            paddle::Optional("Outcome"), paddle::Optional("Notice"));
TS_BUILD_OP(narrow, Narrow, "Narrow", "Values");
TS_BUILD_OP(mix, Mix, "Values", paddle::Optional("Norms"), paddle::Optional("Product"),
            paddle::Optional("Left"), paddle::Optional("Right"), paddle::Optional("ByRows"),
            paddle::Optional("RowUnits"), paddle::Optional("ByColumns"),
            paddle::Optional("ColumnUnits"));
TS_BUILD_OP(fp8_choose_scale, Fp8ChooseScale, "Chosen", "Values", paddle::Optional("Scale"));
TS_BUILD_OP(fp8_quantize, Fp8Quantize, "UsedScale", "Codes", "Values", "Scale",
            paddle::Optional("History"), paddle::Optional("Spare"));
TS_BUILD_OP(fp8_dequantize, Fp8Dequantize, "Values", "Codes", "Scale");
TS_BUILD_OP(fp8_cast_operand, Fp8CastOperand, "InverseScale", paddle::Optional("Codes"),
            paddle::Optional("Transposed"), "Values", "Scale", paddle::Optional("History"),
            paddle::Optional("Spare"));
TS_BUILD_OP(fp8_widen, Fp8Widen, "Values", "Codes");
TS_BUILD_OP(fp8_finish, Fp8Finish, "Values", "Product", "Left", "Right", paddle::Optional("Bias"));
TS_BUILD_OP(fp8_collect, Fp8Collect, "Amaxes", paddle::Vec("Histories"), paddle::Vec("Spares"));
TS_BUILD_OP(fp8_update, Fp8Update, "Amaxes", paddle::Vec("Histories"), paddle::Vec("Scales"),
            "Recipes");
