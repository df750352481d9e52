// A table's rows, summed over the tail under a softmax, to within a budget of error.
//
// A row of the batch takes each tile in one of two ways. It visits the tile, in 8 bits with the heavy entries exact, or
// it skips the tile and takes its centroid for all its words. The mass estimate tells which is needed. Every few tiles
// are visited by all rows anyway, and that audit measures what skipping costs. Over budget, the sum is planned again.
#pragma once

#include "packed/tail.h"

namespace aelfast {
namespace {

// What the sums so far have taught, for planning the next.
struct ErrorController {
  // `rows` counts the whole batch. Over few rows, neither the audit's sample nor stock PyTorch's own error averages
  // out, so the error of the skipped tiles counts several times: 37 for one row, 3 for four, and 1 for many.
  explicit ErrorController(Index rows) : margin(1 + 36 / (float(rows) * rows)) {}

  const float margin;
  float skipping = 1.5f;  // The skipped tiles' error over its forecast.
  float entries = 1;      // Lowers the limit above which an entry is exact.
  Index sums = 0;
};

// In a backward pass a word's coefficient is its mass times (its product here - the row's `mean`).
struct GradientProducts {
  const Products& products;
  const float* mean;
};

class TailSum {
 public:
  // Each row's `top` word is left out, and is taken out of `estimate`. Without `gradient`, a coefficient is a mass.
  TailSum(const Tail& tail, const MassEstimate& estimate, const Index* top, const Matrix& table,
          const QuantizedTable& quantized, const GradientProducts* gradient)
      : tail_(tail),
        estimate_(estimate),
        top_(top),
        table_(table),
        quantized_(quantized),
        gradient_(gradient),
        corrected_(tail.has_weight(table)),
        parts_(smaller(tail.threads, tail.tiles)),
        period_(larger(1, smaller(16, tail.tiles / 12))),
        risks_(tail.tiles, tail.rows),
        at_centroids_(tail.tiles, tail.rows),
        sums_(tail.rows, table.cols, parts_ + 1),
        audits_(tail.rows, table.cols, parts_),
        raw_(kBand, table.cols, parts_),
        bytes_(kBand * kSpan / 4, parts_),
        worst_risks_(tail.tiles),
        visited_(tail.tiles),
        threads_(1, parts_) {}

  // The results: each row's sum, and the total of its coefficients.
  Row sum(Index row) const { return Row(sums_(0), row); }
  float total(Index row) const { return threads_(0)->totals[row]; }

  // `known` is the squared norm of the result without the tail, and finish() gives that of the whole result from the
  // sums. Returns whether their error is within `budget` of it.
  template <class F>
  bool run(double known, float budget, ErrorController& controller, F finish) {
    const Forecast forecast = assess();
    double allowed = budget * budget * (known + forecast.size);
    for (int attempt = 0; attempt < 3 && forecast.least_error <= allowed; ++attempt) {
      const double expected =
          plan(forecast, kSkippingShare * allowed / (controller.skipping * controller.margin), controller.sums++);
      heavy_above_ = 2e-4 * allowed / controller.entries;
      const Errors errors = sweep();
      if (errors.too_many_entries) break;
      allowed = budget * budget * finish();
      const bool kept = controller.margin * errors.skipping + errors.rounding <= allowed;
      if (expected > 0) {
        // Errors that point one way grow faster than their forecast, so a whole correction would overshoot.
        const float change = __builtin_powf(errors.skipping / expected / controller.skipping, kept ? 0.4f : 0.7f);
        controller.skipping = __builtin_fmaxf(0.2f, controller.skipping * __builtin_fmaxf(0.4f, change));
      }
      const float excess = errors.rounding / (0.3 * allowed);
      controller.entries = __builtin_fmaxf(1, controller.entries * (excess > 1 ? 2 * excess * excess : 0.8f));
      if (kept) return true;
    }
    return false;
  }

 private:
  static constexpr Index kBins = 1024, kBinShift = 21;  // A risk's bin is its leading bits.
  static constexpr float kTableNoise = 1e-4f;           // The variance of a table's rounding over its energy.
  static constexpr float kCoefficientNoise =
      8.0f / (I8::kLevels * I8::kLevels);  // About the same for a tile's coefficients.

  // Of the allowed variance. A second sweep costs far more than a few more tiles, and 7-bit rows round more.
  static constexpr double kSkippingShare = I8::kLevels < 127 ? 0.5 : 0.6;

  struct Forecast {
    double size, least_error;  // Squared: of the sum, and of the rounding that no few exact entries would remove.
    float bins[kBins];         // The sum of the risks in each.
  };
  struct Errors {
    double skipping, rounding;
    bool too_many_entries;
  };
  struct Thread {
    float totals[kTailBlock], corrections[kTailBlock];
    double audited, rounding;  // Sums of squared norms.
    Index room;                // For exact entries, beyond which the dense sweep is cheaper.
  };

  // A coefficient over its mass: the mean in a tile, and the mean square.
  AELFAST_INLINE float mean_factor(Index tile, Index row) const {
    return gradient_ ? gradient_->products.at_centroid(tile, row) - gradient_->mean[row] : 1;
  }
  AELFAST_INLINE float power(Index tile, Index row) const {
    const float mean = mean_factor(tile, row);
    return mean * mean + (gradient_ ? gradient_->products.variance(tile, row) : 0);
  }

  // About the squared error that a word of mass 1 would bring by its rounding.
  AELFAST_INLINE float word_noise(Index tile, Index row) const {
    const TileStats& stats = stats_of(quantized_, tile);
    return power(tile, row) * (tail_.noise(tile, row) * stats.reach + (kTableNoise + kCoefficientNoise) * stats.radius);
  }

  // A risk is the forecast of the squared error if a tile is skipped.
  AELFAST_FLAT Forecast assess() const {
    const Buffer<Forecast> forecasts(1, parts_);
    parallel(tail_.threads, parts_, [&](Index part) {
      Forecast& mine = *forecasts(part) = {};
      const Range tiles = share(tail_.tiles, part, parts_);
      for (Index tile = tiles.first; tile < tiles.end(); ++tile) {
        const TileStats stats = stats_of(quantized_, tile);
        float* const risks = &risks_().at<float>(tile);
        float size = 0, least_error = 0, worst = 0;
        for (Index row = 0; row < tail_.rows; ++row) {
          const float mass = estimate_.masses.at<float>(tile, row), squares = estimate_.squares.at<float>(tile, row);
          const float weight = squares * power(tile, row);
          // A tile whose mass is in a few words can have them exact.
          if (mass * mass > 32 * squares) least_error += mass * mass / kSpan * word_noise(tile, row);
          size += weight * stats.energy, risks[row] = weight * stats.spread;
          if (gradient_) risks[row] += squares * gradient_->products.variance(tile, row) * (stats.reach - stats.radius);
          mine.bins[load<uint32_t>(risks + row) >> kBinShift & (kBins - 1)] += risks[row];
          worst = risks[row] <= worst ? worst : risks[row];
        }
        worst_risks_()[tile] = worst;
        mine.size += size, mine.least_error += least_error / 4;
      }
    });
    Forecast& all = *forecasts(0);
    for (Index part = 1; part < parts_; ++part) {
      all.size += forecasts(part)->size, all.least_error += forecasts(part)->least_error;
      add(Row(forecasts(part)->bins, kBins), Row(all.bins, kBins));
    }
    return all;
  }

  // Skips the least risky, up to a total of `room`, and returns that total.
  double plan(const Forecast& forecast, double room, Index turn) {
    double total = 0;
    uint32_t bin = 0;
    // No one skipped tile may matter much, or the audit could miss the harm.
    for (; bin < kBins - 8 && total + forecast.bins[bin] <= room && bin_start(bin + 1) <= room / 16; ++bin)
      total += forecast.bins[bin];
    skip_below_ = bin_start(bin), audit_turn_ = turn % period_;
    for (Index row = 0; row < tail_.rows; ++row)
      if (const Index tile = (top_[row] - tail_.head) / kSpan; top_[row] >= tail_.head)
        risks_().at<float>(tile, row) = worst_risks_()[tile] = kInfinity;
    return total;
  }

  static float bin_start(uint32_t bin) { return bin <<= kBinShift, load<float>(&bin); }
  bool audited(Index tile) const { return tile % period_ == audit_turn_; }
  bool skipped(Index tile, Index row) const { return risks_().at<float>(tile, row) < skip_below_; }

  bool wanted(Index tile) const { return audited(tile) || worst_risks_()[tile] >= skip_below_; }

  AELFAST_INLINE float correction(Index tile, Index row) const {
    return tail_.correction(tile, row, stats_of(quantized_, tile).energy);
  }

  AELFAST_INLINE void skip(Thread& mine, Index tile, Index row) const {
    const float coefficient = estimate_.masses.at<float>(tile, row) * mean_factor(tile, row);
    at_centroids_().at<float>(tile, row) = coefficient, mine.totals[row] += coefficient;
    if (corrected_) mine.corrections[row] += coefficient * correction(tile, row);
  }

  AELFAST_FLAT Errors sweep() const {
    Index count = 0;
    for (Index tile = 0; tile < tail_.tiles; ++tile)
      if (wanted(tile)) visited_()[count++] = tile;
    parallel(tail_.threads, parts_, [&](Index part) {
      Thread& mine = *threads_(part) = {{}, {}, 0, 0, tail_.rows * tail_.tiles * kSpan / 64 / parts_};
      const Range tiles = share(tail_.tiles, part, parts_);
      for (Index tile = tiles.first; tile < tiles.end(); ++tile)
        if (!wanted(tile))
          for (Index row = 0; row < tail_.rows; ++row) skip(mine, tile, row);
      Prefetcher prefetcher;
      clear(sums_(part)), clear(audits_(part));
      for (Index i = part; i < count && mine.room >= 0; i += parts_) {
        if (i + parts_ < count) want(visited_()[i + parts_], prefetcher);
        visit(part, visited_()[i], prefetcher);
      }
    });
    for (Index part = 0; part < parts_; ++part)
      if (threads_(part)->room < 0) return {0, 0, true};

    dense(tail_.hidden).linear(tail_.threads, at_centroids_(), true, quantized_.centroids, true, {}, sums_(parts_));
    Thread& all = *threads_(0);
    double coherent = 0;
    for (Index part = 1; part < parts_; ++part) {
      const Thread& one = *threads_(part);
      all.audited += one.audited, all.rounding += one.rounding;
      for (Index row = 0; row < tail_.rows; ++row)
        all.totals[row] += one.totals[row], add(Row(audits_(part), row), Row(audits_(0), row));
    }
    for (Index row = 0; row < tail_.rows; ++row) {
      float shift = 0;
      for (Index part = 0; part < parts_; ++part)
        add(Row(sums_(part + 1), row), sum(row)), shift += threads_(part)->corrections[row];
      if (corrected_) add(Row(tail_.hidden, row), sum(row), shift);
      coherent += dot(Row(audits_(0), row), Row(audits_(0), row));
    }
    // Errors that point one way grow with the number of tiles, and the others with its root.
    const double unseen = period_ - 1, aligned = coherent > all.audited ? coherent - all.audited : 0;
    return {unseen * (all.audited + unseen * aligned), all.rounding, false};
  }

  void want(Index tile, Prefetcher& prefetcher) const {
    for (const Matrix& m : (Matrix[3]){risks_(), at_centroids_(), estimate_.masses}) fetch_row(m, tile);
    tail_.want(tile, prefetcher);
    if (gradient_) gradient_->products.want(tile, prefetcher);
    prefetcher.want(quantized_.by_column.slice(tile, 1));
  }

  AELFAST_FLAT void visit(Index part, Index tile, Prefetcher& prefetcher) const {
    Index rows[kTailBlock], count = 0;
    for (Index row = 0; row < tail_.rows; ++row)
      audited(tile) || !skipped(tile, row) ? void(rows[count++] = row) : skip(*threads_(part), tile, row);
    alignas(64) float biases[kSpan];
    tail_.read_biases(tile, biases);
    const ByteTile bytes = by_column(quantized_, tile);
    const Index bands = chunks(count, kBand), calls = gradient_ ? 3 : 2;
    for (Index b = 0; b < bands; ++b) {
      const Range band = share(count, b, bands, 6);
      const Index* const some = rows + band.first;
      tail_.products.multiply(part, tile, some, band.count, prefetcher, (bands - b) * calls);
      if (gradient_) gradient_->products.multiply(part, tile, some, band.count, prefetcher, (bands - b) * calls - 1);
      float steps[kBand];
      for (Index slot = 0; slot < band.count; ++slot) steps[slot] = coefficients(part, tile, slot, some[slot], biases);
      bytes.multiply(band.count, {bytes_(part), kSpan / 4, 1}, raw_(part), prefetcher, (bands - b - 1) * calls + 1);
      for (Index slot = 0; slot < band.count; ++slot) {
        const float* const raw = (const float*)raw_(part).address(slot);
        float* const to = (float*)sums_(part).address(some[slot]);
        for (Index i = 0; i < bytes.cols; i += kLanes) store(to + i, load(to + i) + bytes.value(raw, i) * steps[slot]);
        if (skipped(tile, some[slot])) audit(part, tile, some[slot], {bytes, raw, steps[slot]});
      }
    }
  }

  // Adds the row's heavy entries to its sum, and leaves the others' coefficients as bytes. Returns their step.
  AELFAST_INLINE float coefficients(Index part, Index tile, Index slot, Index row, const float* biases) const {
    Thread& mine = *threads_(part);
    alignas(64) float values[kSpan];
    const Range words = tail_.words_of(tile);
    const Vec most = tail_.logits(part, tile, slot, row, biases).write(values);
    const bool has_top = top_[row] >= words.first && top_[row] < words.end();
    if (has_top) values[top_[row] - words.first] = -kInfinity;

    float heavy = 0, heavy_squares = 0;
    const float noise = word_noise(tile, row);
    if (any_above(rough_exp2(2 * most) * noise, heavy_above_))
      for_above(values, __builtin_log2f(heavy_above_ / noise) / 2, [&](Index w) {
        const float mass = __builtin_exp2f(tail_.exact(row, words.first + w));
        const float factor = gradient_ ? gradient_->products.exact(row, words.first + w) - gradient_->mean[row] : 1;
        add(Row(table_, words.first + w), Row(sums_(part), row), mass * factor);
        heavy += mass * factor, heavy_squares += mass * mass, values[w] = -kInfinity, --mine.room;
      });

    Vec totals = {}, squares = {}, mass_squares = {};
    const auto each = [&](auto factor) {
#pragma GCC unroll 16
      for (Index i = 0; i < kSpan; i += kLanes) {
        const Vec mass = rough_exp2(load(values + i)), coefficient = mass * factor(i);
        store(values + i, coefficient);
        totals += coefficient, squares += coefficient * coefficient, mass_squares += mass * mass;
      }
    };
    if (gradient_) {
      const Products::Span span = gradient_->products.span(part, tile, slot, row);
      each([&, mean = mean_factor(tile, row)](Index i) { return span.get(i) + mean; });
    } else {
      each([](Index) { return splat(1); });
    }
    const float light = aelfast::sum(totals);
    at_centroids_().at<float>(tile, row) = light, mine.totals[row] += light + heavy;
    if (has_top && !gradient_) {
      estimate_.masses.at<float>(tile, row) = light + heavy;
      estimate_.squares.at<float>(tile, row) = aelfast::sum(mass_squares) + heavy_squares;
    }

    const float step = to_bytes(Row(values, kSpan), magnitudes(Row(values, kSpan)), kOtherTurn * (tile % 64),
                                bytes_(part) + slot * kSpan / 4);
    const TileStats& stats = stats_of(quantized_, tile);
    const float of_gradient = gradient_ ? gradient_->products.noise(tile, row) * stats.reach : 0;
    const float of_rest = tail_.noise(tile, row) * stats.reach + kTableNoise * stats.radius;
    mine.rounding +=
        aelfast::sum(squares * of_rest + mass_squares * of_gradient) + step * step / 6 * kSpan * stats.energy;
    return step;
  }

  // What the tile's centroid would have missed. The top word takes up any error in the coefficients' total.
  AELFAST_INLINE void audit(Index part, Index tile, Index row, const Products::Span& about_centroid) const {
    const float forecast = estimate_.masses.at<float>(tile, row) * mean_factor(tile, row);
    const float excess = at_centroids_().at<float>(tile, row) - forecast, shift = forecast * correction(tile, row);
    float* const to = (float*)audits_(part).address(row);
    Vec squares = {};
    with_dtype(table_.dtype, [&](DType dtype) {
      for_vectors(table_.cols, [&](Index i, Index count) {
        const auto get = [&](const Matrix& m, Index r) { return Row(m, r).as(dtype).part(i, count).get(0); };
        Vec missed = about_centroid.get(i) + excess * (get(quantized_.centroids, tile) - get(table_, top_[row]));
        if (corrected_) missed -= shift * get(tail_.hidden, row);
        store(to + i, load(to + i) + missed);
        squares += missed * missed;
      });
    });
    threads_(part)->audited += aelfast::sum(squares);
  }

  const Tail& tail_;
  const MassEstimate estimate_;
  const Index* const top_;
  const Matrix table_;
  const QuantizedTable quantized_;
  const GradientProducts* const gradient_;
  const bool corrected_;
  const Index parts_, period_;
  const Floats risks_, at_centroids_, sums_, audits_, raw_;
  const Buffer<float> bytes_, worst_risks_;
  const Buffer<Index> visited_;
  const Buffer<Thread> threads_;
  float skip_below_ = 0, heavy_above_ = 0;
  Index audit_turn_ = 0;
};

}  // namespace
}  // namespace aelfast
