// A table's rows, summed over the tail under a softmax, to within a budget of error.
//
// A row of the batch takes each tile in one of two ways. It visits the tile, in 8 bits with the heavy entries exact,
// or it lets the tile's mean stand in. The survey tells which is needed. Every few tiles are visited by all rows
// anyway, and that audit measures what the stand-ins cost. If the error is over budget, the sum is planned again.
#pragma once

#include "tail.h"

namespace aelfast {
namespace {

// What the sums so far have taught, for planning the next.
struct Caution {
  // `rows` counts the whole batch. Over few rows, neither the audit's sample nor stock PyTorch's own error averages
  // out, so the error of the skipped tiles counts several times: 37 for one row, 3 for four, and 1 for many.
  explicit Caution(Index rows) : margin(1 + 36 / (float(rows) * rows)) {}

  const float margin;
  float skipping = 1.5f;  // The stand-ins' error over its forecast.
  float entries = 1;      // Lowers the limit above which an entry is exact.
  Index sums = 0, failures = 0;

  bool given_up() const { return failures >= 2; }
};

// In a backward pass a word's coefficient is its mass times (its product here - the row's `mean`).
struct Gains {
  const Products& products;
  const float* mean;
};

class TailSum {
 public:
  // Each row's `top` word is left out, and is taken out of `survey`. Without `gains`, a coefficient is a mass.
  TailSum(const Tail& tail, const Survey& survey, const Index* top, const Matrix& table, const Coarse& coarse,
          const Gains* gains)
      : tail_(tail),
        survey_(survey),
        top_(top),
        table_(table),
        coarse_(coarse),
        gains_(gains),
        leaning_(tail.has_weight(table)),
        parts_(smaller(tail.threads, tail.tiles)),
        period_(larger(1, smaller(16, tail.tiles / 12))),
        risks_(tail.tiles, tail.rows),
        at_means_(tail.tiles, tail.rows),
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
  bool run(double known, float budget, Caution& caution, F finish) {
    const Forecast forecast = assess();
    double allowed = budget * budget * (known + forecast.size);
    for (int attempt = 0; attempt < 3 && forecast.least_error <= allowed; ++attempt) {
      const double expected = plan(forecast, 0.6 * allowed / (caution.skipping * caution.margin), caution.sums++);
      heavy_above_ = 2e-4 * allowed / caution.entries;
      const Errors errors = sweep();
      if (errors.too_many_entries) break;
      allowed = budget * budget * finish();
      const bool kept = caution.margin * errors.skipping + errors.rounding <= allowed;
      if (expected > 0) {
        // Errors that point one way grow faster than their forecast, so a whole correction would overshoot.
        const float change = __builtin_powf(errors.skipping / expected / caution.skipping, kept ? 0.4f : 0.7f);
        caution.skipping = __builtin_fmaxf(0.2f, caution.skipping * __builtin_fmaxf(0.4f, change));
      }
      const float excess = errors.rounding / (0.3 * allowed);
      caution.entries = __builtin_fmaxf(1, caution.entries * (excess > 1 ? 2 * excess * excess : 0.8f));
      if (kept) return caution.failures = 0, true;
    }
    return ++caution.failures, false;
  }

 private:
  static constexpr Index kBins = 1024, kBinShift = 21;  // A risk's bin is its leading bits.
  static constexpr float kTableNoise = 1e-4f;           // The variance of a table's rounding over its energy.
  static constexpr float kCoefficientNoise = 5e-4f;     // About the same for a tile's coefficients.

  struct Forecast {
    double size, least_error;  // Squared: of the sum, and of the rounding that no few exact entries would remove.
    float bins[kBins];         // The sum of the risks in each.
  };
  struct Errors {
    double skipping, rounding;
    bool too_many_entries;
  };
  struct Thread {
    float totals[kTailBlock], leans[kTailBlock];
    double audited, rounding;  // Sums of squared norms.
    Index room;                // For exact entries, beyond which the dense sweep is cheaper.
  };

  // A coefficient over its mass: the mean in a tile, and the mean square.
  AELFAST_INLINE float mean_factor(Index tile, Index row) const {
    return gains_ ? gains_->products.at_mean(tile, row) - gains_->mean[row] : 1;
  }
  AELFAST_INLINE float power(Index tile, Index row) const {
    const float mean = mean_factor(tile, row);
    return mean * mean + (gains_ ? gains_->products.variance(tile, row) : 0);
  }

  // About the squared error that a word of mass 1 would bring by its rounding.
  AELFAST_INLINE float word_noise(Index tile, Index row) const {
    const Sizes& sizes = sizes_of(coarse_, tile);
    return power(tile, row) * (tail_.noise(tile, row) * sizes.reach + (kTableNoise + kCoefficientNoise) * sizes.radius);
  }

  // A risk is the forecast of the squared error if a tile's mean stands in.
  AELFAST_FLAT Forecast assess() const {
    const Buffer<Forecast> forecasts(1, parts_);
    parallel(tail_.threads, parts_, [&](Index part) {
      Forecast& mine = *forecasts(part) = {};
      const Range tiles = share(tail_.tiles, part, parts_);
      for (Index tile = tiles.first; tile < tiles.end(); ++tile) {
        const Sizes sizes = sizes_of(coarse_, tile);
        float* const risks = &risks_().at<float>(tile);
        float size = 0, least_error = 0, worst = 0;
        for (Index row = 0; row < tail_.rows; ++row) {
          const float mass = survey_.masses.at<float>(tile, row), squares = survey_.squares.at<float>(tile, row);
          const float weight = squares * power(tile, row);
          // A tile whose mass is in a few words can have them exact.
          if (mass * mass > 32 * squares) least_error += mass * mass / kSpan * word_noise(tile, row);
          size += weight * sizes.energy, risks[row] = weight * sizes.spread;
          if (gains_) risks[row] += squares * gains_->products.variance(tile, row) * (sizes.reach - sizes.radius);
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

  // Lets the least risky stand in, up to a total of `room`, and returns that total.
  double plan(const Forecast& forecast, double room, Index turn) {
    double total = 0;
    uint32_t bin = 0;
    // No one stand-in may matter much, or the audit could miss the harm.
    for (; bin < kBins - 8 && total + forecast.bins[bin] <= room && bin_start(bin + 1) <= room / 16; ++bin)
      total += forecast.bins[bin];
    skip_below_ = bin_start(bin), audit_turn_ = turn % period_;
    for (Index row = 0; row < tail_.rows; ++row)
      if (const Index tile = (top_[row] - kHead) / kSpan; top_[row] >= kHead)
        risks_().at<float>(tile, row) = worst_risks_()[tile] = kInfinity;
    return total;
  }

  static float bin_start(uint32_t bin) { return bin <<= kBinShift, load<float>(&bin); }
  bool audited(Index tile) const { return tile % period_ == audit_turn_; }
  bool stands_in(Index tile, Index row) const { return risks_().at<float>(tile, row) < skip_below_; }

  bool wanted(Index tile) const { return audited(tile) || worst_risks_()[tile] >= skip_below_; }

  AELFAST_INLINE float lean(Index tile, Index row) const {
    return tail_.lean(tile, row, sizes_of(coarse_, tile).energy);
  }

  AELFAST_INLINE void stand_in(Thread& mine, Index tile, Index row) const {
    const float coefficient = survey_.masses.at<float>(tile, row) * mean_factor(tile, row);
    at_means_().at<float>(tile, row) = coefficient, mine.totals[row] += coefficient;
    if (leaning_) mine.leans[row] += coefficient * lean(tile, row);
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
          for (Index row = 0; row < tail_.rows; ++row) stand_in(mine, tile, row);
      Ahead ahead;
      clear(sums_(part)), clear(audits_(part));
      for (Index i = part; i < count && mine.room >= 0; i += parts_) {
        if (i + parts_ < count) want(visited_()[i + parts_], ahead);
        visit(part, visited_()[i], ahead);
      }
    });
    for (Index part = 0; part < parts_; ++part)
      if (threads_(part)->room < 0) return {0, 0, true};

    linear<BF16>(tail_.threads, at_means_(), true, coarse_.means, true, {}, sums_(parts_));
    Thread& all = *threads_(0);
    double coherent = 0;
    for (Index part = 1; part < parts_; ++part) {
      const Thread& one = *threads_(part);
      all.audited += one.audited, all.rounding += one.rounding;
      for (Index row = 0; row < tail_.rows; ++row)
        all.totals[row] += one.totals[row], add(Row(audits_(part), row), Row(audits_(0), row));
    }
    for (Index row = 0; row < tail_.rows; ++row) {
      float leaning = 0;
      for (Index part = 0; part < parts_; ++part)
        add(Row(sums_(part + 1), row), sum(row)), leaning += threads_(part)->leans[row];
      if (leaning_) add(Row(tail_.hidden, row), sum(row), leaning);
      coherent += dot(Row(audits_(0), row), Row(audits_(0), row));
    }
    // Errors that point one way grow with the number of tiles, and the others with its root.
    const double unseen = period_ - 1, aligned = coherent > all.audited ? coherent - all.audited : 0;
    return {unseen * (all.audited + unseen * aligned), all.rounding, false};
  }

  void want(Index tile, Ahead& ahead) const {
    for (const Matrix& m : (Matrix[3]){risks_(), at_means_(), survey_.masses}) fetch_row(m, tile);
    tail_.want(tile, ahead);
    if (gains_) gains_->products.want(tile, ahead);
    ahead.want(coarse_.down.slice(tile, 1));
  }

  AELFAST_FLAT void visit(Index part, Index tile, Ahead& ahead) const {
    Index rows[kTailBlock], count = 0;
    for (Index row = 0; row < tail_.rows; ++row)
      audited(tile) || !stands_in(tile, row) ? void(rows[count++] = row) : stand_in(*threads_(part), tile, row);
    alignas(64) float biases[kSpan];
    tail_.read_biases(tile, biases);
    const ByteTile down(coarse_.down.address(tile), table_.cols, kSpan);
    const Index bands = chunks(count, kBand), calls = gains_ ? 3 : 2;
    for (Index b = 0; b < bands; ++b) {
      const Range band = share(count, b, bands, 6);
      const Index* const some = rows + band.first;
      tail_.products.multiply(part, tile, some, band.count, ahead, (bands - b) * calls);
      if (gains_) gains_->products.multiply(part, tile, some, band.count, ahead, (bands - b) * calls - 1);
      float steps[kBand];
      for (Index slot = 0; slot < band.count; ++slot) steps[slot] = coefficients(part, tile, slot, some[slot], biases);
      down.multiply(band.count, {bytes_(part), kSpan / 4, 1}, raw_(part), ahead, (bands - b - 1) * calls + 1);
      for (Index slot = 0; slot < band.count; ++slot) {
        const float* const raw = (const float*)raw_(part).address(slot);
        float* const to = (float*)sums_(part).address(some[slot]);
        for (Index i = 0; i < down.lanes; i += kLanes) store(to + i, load(to + i) + down.value(raw, i) * steps[slot]);
        if (stands_in(tile, some[slot])) audit(part, tile, some[slot], {down, raw, steps[slot]});
      }
    }
  }

  // Adds the row's heavy entries to its sum, and leaves the others' coefficients as bytes. Returns their step.
  AELFAST_INLINE float coefficients(Index part, Index tile, Index slot, Index row, const float* biases) const {
    Thread& mine = *threads_(part);
    alignas(64) float values[kSpan];
    const Range words = tail_.words_of(tile);
    const Vec most = tail_.logits(part, tile, slot, row, biases, values);
    const bool has_top = top_[row] >= words.first && top_[row] < words.end();
    if (has_top) values[top_[row] - words.first] = -kInfinity;

    float heavy = 0, heavy_squares = 0;
    const float noise = word_noise(tile, row);
    if (any_above(rough_exp2(2 * most) * noise, heavy_above_))
      for_above(values, __builtin_log2f(heavy_above_ / noise) / 2, [&](Index w) {
        const float mass = __builtin_exp2f(tail_.exact(row, words.first + w));
        const float factor = gains_ ? gains_->products.exact(row, words.first + w) - gains_->mean[row] : 1;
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
    if (gains_) {
      const Products::Span span = gains_->products.span(part, tile, slot, row);
      each([&, mean = mean_factor(tile, row)](Index i) { return span.get(i) + mean; });
    } else {
      each([](Index) { return splat(1); });
    }
    const float light = aelfast::sum(totals);
    at_means_().at<float>(tile, row) = light, mine.totals[row] += light + heavy;
    if (has_top && !gains_) {
      survey_.masses.at<float>(tile, row) = light + heavy;
      survey_.squares.at<float>(tile, row) = aelfast::sum(mass_squares) + heavy_squares;
    }

    const float step = to_bytes(Row(values, kSpan), magnitudes(Row(values, kSpan)), kOtherTurn * (tile % 64),
                                bytes_(part) + slot * kSpan / 4);
    const Sizes& sizes = sizes_of(coarse_, tile);
    const float of_gains = gains_ ? gains_->products.noise(tile, row) * sizes.reach : 0;
    const float of_rest = tail_.noise(tile, row) * sizes.reach + kTableNoise * sizes.radius;
    mine.rounding += aelfast::sum(squares * of_rest + mass_squares * of_gains) + step * step / 6 * kSpan * sizes.energy;
    return step;
  }

  // What the tile's mean would have missed. The top word takes up any error in the coefficients' total.
  AELFAST_INLINE void audit(Index part, Index tile, Index row, const Products::Span& about_mean) const {
    const float stand_in = survey_.masses.at<float>(tile, row) * mean_factor(tile, row);
    const float excess = at_means_().at<float>(tile, row) - stand_in, leaning = stand_in * lean(tile, row);
    const Row hidden = Row(tail_.hidden, row).as(DType::bf16);
    const Row mean = Row(coarse_.means, tile).as(DType::bf16), top = Row(table_, top_[row]).as(DType::bf16);
    float* const to = (float*)audits_(part).address(row);
    Vec squares = {};
    for (Index i = 0; i < table_.cols; i += kLanes) {
      Vec missed = about_mean.get(i) + excess * (mean.get(i) - top.get(i));
      if (leaning_) missed -= leaning * hidden.get(i);
      store(to + i, load(to + i) + missed);
      squares += missed * missed;
    }
    threads_(part)->audited += aelfast::sum(squares);
  }

  const Tail& tail_;
  const Survey survey_;
  const Index* const top_;
  const Matrix table_;
  const Coarse coarse_;
  const Gains* const gains_;
  const bool leaning_;
  const Index parts_, period_;
  const Floats risks_, at_means_, sums_, audits_, raw_;
  const Buffer<float> bytes_, worst_risks_;
  const Buffer<Index> visited_;
  const Buffer<Thread> threads_;
  float skip_below_ = 0, heavy_above_ = 0;
  Index audit_turn_ = 0;
};

}  // namespace
}  // namespace aelfast
