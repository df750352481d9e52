// Whole-matrix operations around the recurrences and the loss.
#pragma once

#include "matmul/matmul.h"

namespace aelfast {
namespace {

template <class E>
void linear(int threads, Matrix input, bool input_flipped, Matrix weight, bool weight_flipped, Matrix bias,
            Matrix out) {
  constexpr Index kRows = 192, kDepth = 160, kPanels = 640 / kPanel;  // A block: its operands stay in L2.
  const Index depth = input_flipped ? input.rows : input.cols;
  const Panels<E> packed(threads, weight, weight_flipped ? Sum::down : Sum::across);
  const Index wanted = out.rows * out.cols * depth < 1 << 18 ? 1 : threads;
  const Index row_parts = smaller(wanted, chunks(out.rows, 24)), col_parts = smaller(wanted / row_parts, packed.count);
  const Index parts = row_parts * col_parts, steps = chunks(packed.depth, kDepth);
  const Floats products(smaller(kRows, out.rows), smaller(kPanels * kPanel, out.cols), parts);
  const Buffer<float> scratch(larger(kRows * padded(kDepth), kDepth * padded(kRows)), parts);
  prefer_huge_pages(out);

  const auto block = [&](Index part, Range rows, Range panels) {
    Prefetcher prefetcher;
    const Matrix product = products(part);
    for (Index step = 0; step < steps; ++step) {
      const Range words = share(packed.depth, step, steps);
      const Index first = words.first * E::kPack, count = smaller(words.count * E::kPack, depth - first);
      const Left left =
          input_flipped
              ? pack_down<E>(input.slice(first, count).columns(rows.first, rows.count), scratch(part), padded(kRows))
                    .transposed()
              : as_left<E>(input.slice(rows.first, rows.count).columns(first, count), scratch(part));
      matmul<E>(rows.count, left, packed, words, panels, into(product, step > 0), prefetcher);
    }
    const Index first = panels.first * kPanel, count = smaller(panels.count * kPanel, out.cols - first);
    for (Index r = 0; r < rows.count; ++r) {
      const Row sum(product, r), to = Row(out, rows.first + r).part(first, count);
      if (!bias) {
        copy(sum, to);
        continue;
      }
      const Row shift = Row(bias, 0).part(first, count);
      to.fill([&](Index i) { return sum.get(i) + shift.get(i); });
    }
  };

  parallel(threads, parts, [&](Index part) {
    const Range rows = share(out.rows, part % row_parts, row_parts),
                panels = share(packed.count, part / row_parts, col_parts);
    const Index blocks = chunks(rows.count, kRows);
    for (Index b = 0; b < blocks; ++b) {
      const Range some = share(rows.count, b, blocks, 6);
      for (Index p = panels.first; p < panels.end(); p += kPanels)
        block(part, {rows.first + some.first, some.count}, {p, smaller(kPanels, panels.end() - p)});
    }
  });
}

// `from` and `to` are one row each.
inline void scaled(int threads, Matrix from, float factor, Matrix to) {
  prefer_huge_pages(to);
  const Index parts = smaller(threads, chunks(to.cols, 1 << 16));
  parallel(threads, parts, [&](Index part) {
    const Range mine = share(to.cols, part, parts, 64);
    const Row source = Row(from, 0).part(mine.first, mine.count);
    Row(to, 0).part(mine.first, mine.count).fill([&](Index i) { return source.get(i) * factor; });
  });
}

}  // namespace
}  // namespace aelfast
