// The expected embedding and its gradient by importance sampling: both are sums over the words that were drawn.
#pragma once

#include "packed/proposal.h"

namespace aelfast {
namespace {

// The share of the allowed variance that a first sample aims at. A row's likely words are often much alike, which makes
// its gradient smaller than forecast, and a second sample costs more than a larger first one.
constexpr float kAim = 0.12f;

// A sample whose weights sum to 1 in each row, with the threshold that it was drawn under and the rows' log-sum-exps.
struct WeightedSample {
  Sample sample;
  float threshold, lse[kTailBlock];
};

// Calls work(a new WeightedSample) and returns its result, or NaN if the dense sweep would be cheaper.
template <class F>
double with_sample(Proposal& proposal, float threshold, F work) {
  for (Index row = 0; row < proposal.rows; ++row) proposal.thresholds[row] = threshold;
  const Index count = proposal.draw(INT64_MAX);
  // A drawn word costs about this many of the dense sweep's, which takes as long for a few rows as for one.
  constexpr Index kCost = kLanes == 16 ? 6 : 4;
  if (count > proposal.tiles * kSpan * (proposal.rows + 3) / kCost) return kNaN;
  const Buffer<Entry> entries(count);
  WeightedSample drawn = {{entries(), count}, threshold};
  proposal.weigh(drawn.sample);
  double totals[kTailBlock] = {};
  for (const Entry& entry : drawn.sample) totals[entry.row] += entry.weight;
  for (Index row = 0; row < proposal.rows; ++row) {
    if (!(totals[row] > 0 && totals[row] < 1e6)) return kNaN;
    drawn.lse[row] = proposal.reference[row] * (1 / kLog2E) + __builtin_log(totals[row]), totals[row] = 1 / totals[row];
  }
  for (Entry& entry : drawn.sample) entry.weight *= totals[entry.row];
  return work(drawn);
}

// Each row's sum of coefficient(entry) × (the entry's row of `table` - that of the row's `top` word).
template <class F>
AELFAST_FLAT void sum_entries(int threads, const Sample& sample, const Matrix& table, const Index* top,
                              const Matrix& to, F coefficient) {
  const Floats sums(to.rows, table.cols, threads);
  const Buffer<float> totals(to.rows, threads);
  for (Index part = 0; part < threads; ++part) clear(sums(part)), memset(totals(part), 0, 4 * to.rows);
  // Up to four words of one row share a pass over its sum.
  const auto add_run = [&](Index part, const Entry* entries, auto run) {
    constexpr Index kCount = decltype(run)::kValue;
    float factors[kCount], *const sum = (float*)sums(part).address(entries->row);
    char* words[kCount];
    for (Index i = 0; i < kCount; ++i) {
      factors[i] = entries[i].word == top[entries->row] ? 0 : coefficient(entries[i]);
      words[i] = table.address(entries[i].word), totals(part)[entries->row] += factors[i];
    }
    with_dtype(table.dtype, [&](DType dtype) {
      for_vectors(table.cols, [&](Index col, Index count) {
        Vec total = load(sum + col);
#pragma GCC unroll 4
        for (Index i = 0; i < kCount; ++i) total += factors[i] * Row({words[i], dtype}, 0).part(col, count).get(0);
        store(sum + col, total);
      });
    });
    return kCount;
  };
  sample.gather(threads, table, [&](Index part, const Entry* entries, const Entry* end) {
    const auto has_run = [&](Index count) {
      return end - entries >= count && entries[count - 1].row == entries->row &&
             entries[count - 1].word / kGathered == entries->word / kGathered;
    };
    return has_run(4)   ? add_run(part, entries, Count<4>{})
           : has_run(2) ? add_run(part, entries, Count<2>{})
                        : add_run(part, entries, Count<1>{});
  });
  for_rows(threads, to.rows, [&](Index row) {
    for (Index part = 1; part < threads; ++part)
      add(Row(sums(part), row), Row(sums(0), row)), totals(0)[row] += totals(part)[row];
    add(Row(table, top[row]), Row(sums(0), row), -totals(0)[row]);
    copy(Row(sums(0), row), Row(to, row));
  });
}

// A table, and its words' squared distances from their mean.
struct Spread {
  Matrix table, mean;
  const float* distances;
  float median;

  Spread(const Matrix& table, const Pack& pack, bool of_weight)
      : table(table),
        mean(of_weight ? pack.weight_mean : pack.embedding_mean),
        distances(&pack.priorities.at<float>(of_weight ? kWeightDistance : kEmbeddingDistance)),
        median(distances[pack.priorities.cols - 1]) {}
};

// The variance of such sums, over all rows. A drawn word adds to it by its distance from the row's expected word, which
// its likely words stand for. Whole kinds of rare word may go undrawn, so each row counts three more draws of an
// ordinary word, whose coefficient has the mean square `typical`.
template <class F>
double variance_of(const Sample& sample, const Spread& spread, const Index* top, Index rows, double typical,
                   F coefficient) {
  const Floats likely(rows, spread.table.cols);
  clear(likely());
  double masses[kTailBlock] = {}, squares[kTailBlock] = {}, variance = 0;
  for (const Entry& entry : sample) {
    const float value = coefficient(entry), square = (1 - entry.chance) * value * value;
    squares[entry.row] += square, variance += square * spread.distances[entry.word];
    if (entry.weight < 0.005f && entry.word != top[entry.row]) continue;
    add(Row(spread.table, entry.word), Row(likely(), entry.row), entry.weight), masses[entry.row] += entry.weight;
  }
  for (Index row = 0; row < rows; ++row) {
    const Row offset(likely(), row);
    add(Row(spread.mean, 0), offset, -masses[row]);
    const double distance = dot(offset, offset) / (masses[row] * masses[row]);
    variance += squares[row] * distance + 3 * typical * (spread.median + distance);
  }
  return variance;
}

// The squared error that such sums would have if their logits were rounded to bfloat16, as stock PyTorch's are. To
// first order a row's is the sum of coefficient × (rounding - mean rounding) × (word - mean word). Only likely words
// count.
template <class F>
double stock_variance(const WeightedSample& drawn, const Matrix& table, Index rows, float scale, F coefficient) {
  const Floats sums(rows, table.cols, 2);
  const Matrix means = sums(0), errors = sums(1);
  clear(means), clear(errors);
  double masses[kTailBlock] = {}, roundings[kTailBlock] = {}, totals[kTailBlock] = {}, variance = 0;
  const auto for_likely = [&](auto work) {
    for (const Entry& entry : drawn.sample) {
      if (entry.chance < 1 || entry.weight < 0.002f) continue;
      const float logit = (__builtin_logf(entry.weight) + drawn.lse[entry.row]) / scale;
      work(entry, (from_bf16(to_bf16(splat(logit)))[0] - logit) * scale);
    }
  };
  for_likely([&](const Entry& entry, float rounding) {
    masses[entry.row] += entry.weight, roundings[entry.row] += entry.weight * rounding;
    add(Row(table, entry.word), Row(means, entry.row), entry.weight);
  });
  for_likely([&](const Entry& entry, float rounding) {
    const float factor = coefficient(entry) * (rounding - roundings[entry.row] / masses[entry.row]);
    add(Row(table, entry.word), Row(errors, entry.row), factor), totals[entry.row] += factor;
  });
  for (Index row = 0; row < rows; ++row) {
    if (!masses[row]) continue;
    add(Row(means, row), Row(errors, row), -totals[row] / masses[row]);
    variance += dot(Row(errors, row), Row(errors, row));
  }
  return variance;
}

// A block's sample in its rows of the record: a header, and then the entries if there is room for them.
struct SampleRecord {
  struct Header {
    int32_t count;
    float threshold;
  } & header;
  Entry* const entries;
  const Index capacity;

  explicit SampleRecord(const Matrix& floats)
      : header(floats.at<Header>(0)),
        entries((Entry*)floats.data + 1),
        capacity(floats.rows * (floats.cols - 1) * 4 / sizeof(Entry) - 1) {}

  void keep(const WeightedSample& drawn) const {
    header = {int32_t(drawn.sample.count <= capacity ? drawn.sample.count : 0), drawn.threshold};
    memcpy(entries, drawn.sample.entries, header.count * sizeof(Entry));
  }
};

inline double square(double value) { return value * value; }

// Over few rows, an error strays further from its standard deviation.
inline double margin(Index rows) { return 1 + 2.0 / rows; }

// A `variance` over what is allowed, where `nominal` is the squared tolerance times the result's squared norm. Under
// the accuracy rule, the tolerance moves with stock PyTorch's own error, by up to the pack's `slack` either way. The
// rule would allow 4 times the variance stock().
template <class F>
double excess_of(double variance, double nominal, const Pack& pack, Index rows, F stock) {
  if (!variance) return 0;
  const double needed = variance * margin(rows), least = nominal / square(pack.slack());
  if (needed <= least || pack.slack() == 1) return needed / least;
  return needed / __builtin_fmin(nominal * square(pack.slack()), least + 2 * stock());
}

// A variance falls with about the threshold's power 1.4: as the threshold, and as the mass below it.
inline float lowered(float threshold, double excess) { return threshold * __builtin_powf(excess, -0.7f); }

// Calls work(a sample), which returns its variance over what is allowed, on ever larger ones until that is at most 1.
// Returns whether it came to that.
template <class F>
bool sample_until_within(Proposal& proposal, float threshold, F work) {
  for (int attempt = 0; attempt < 3; ++attempt) {
    const double excess = with_sample(proposal, threshold, work);
    if (excess <= 1 || !(excess < 1e6)) return excess <= 1;
    threshold = lowered(threshold, 2 * excess);
  }
  return false;
}

// As embed_by_tiles.
inline bool embed_by_importance(int threads, const Matrix& hidden, const Tables& tables, const Pack& pack,
                                const Soft& soft, const Matrix& floats, const Matrix& origin) {
  const Index rows = hidden.rows;
  const Matrix& embedding = tables.embedding;
  Proposal proposal(threads, hidden, tables.projection, pack);

  // The squared norm of the result, or else of its gradient, if the words' rows were orthonormal.
  double forecast = 0;
  for (Index row = 0; row < rows; ++row) {
    if (!proposal.usable(row)) return false;
    const float peak = proposal.peak[row], others = __builtin_fmaxf(0, proposal.squares[row] - peak * peak);
    const float own = origin ? proposal.probability(row, origin.at<Index>(row)) : 0;
    forecast += origin ? __builtin_fmaxf(0, proposal.squares[row] + 1 - 2 * own)
                       : others + peak * peak * (1 - peak) * (1 - peak);
  }
  // Stock bfloat16 usually errs in proportion to the logits.
  double slack = 0;
  for (Index row = 0; row < rows; ++row)
    slack += __builtin_fminf(pack.slack(), __builtin_fmaxf(1, __builtin_fabsf(proposal.reference[row]) / 13)) / rows;
  const double allowed = square(slack) / margin(rows);
  const double aim = pack.slack() > 1 ? kAim : kAim / 2.5;  // Slack can make up for a forecast that was too high.
  const double goal =
      forecast * allowed * (origin ? 2 * kAim * square(pack.tolerance()) : aim * square(pack.gradient_tolerance()));
  const auto in_range = [](float value) { return __builtin_fminf(kHighestThreshold, __builtin_fmaxf(1e-12f, value)); };
  const float guess = in_range(20 * goal / rows);  // Right if a twentieth of the mass lies below it.
  float threshold = in_range(lowered(guess, proposal.variance(guess) / goal));

  const Spread spread(embedding, pack, bool(origin));
  const auto weight_of = [](const Entry& entry) { return entry.weight; };
  // Fills `soft`, and returns its variance over what is allowed.
  const auto sum = [&](const WeightedSample& drawn) {
    float peak[kTailBlock] = {};
    Index top[kTailBlock];
    for (const Entry& entry : drawn.sample)
      if (const float p = entry.weight * entry.chance; p > peak[entry.row])
        peak[entry.row] = p, top[entry.row] = entry.word;
    sum_entries(threads, drawn.sample, embedding, top, soft.offset.slice(0, rows), weight_of);
    double size = 0;
    for (Index row = 0; row < rows; ++row) {
      const Row expected(soft.expected, row);
      copy(Row(soft.offset, row), expected), add(Row(embedding, top[row]), expected);
      soft.top.at<Index>(row) = top[row], soft.lse.at<float>(row) = drawn.lse[row];
      size += origin ? squared_distance(expected, Row(embedding, origin.at<Index>(row))) : dot(expected, expected);
    }
    if (!origin) SampleRecord(floats).keep(drawn);
    const double variance = variance_of(drawn.sample, spread, top, rows, square(drawn.threshold), weight_of);
    return excess_of(variance, size * square(pack.tolerance()), pack, rows,
                     [&] { return stock_variance(drawn, embedding, rows, tables.projection.scale, weight_of); });
  };
  return sample_until_within(proposal, threshold, sum);
}

// As embed_by_tiles_backward. It draws again if the forward pass's sample was not kept, or is too small.
inline bool embed_by_importance_backward(int threads, const Matrix& hidden, const Tables& tables, const Pack& pack,
                                         const Soft& soft, const Matrix& floats, const Matrix& grad,
                                         const Matrix& d_hidden) {
  const Index rows = hidden.rows;
  const float scale = tables.projection.scale;
  Index top[kTailBlock];
  double power = 0;  // The mean square of an ordinary word's product with a row of `grad`.
  for (Index row = 0; row < rows; ++row) {
    top[row] = soft.top.at<Index>(row);
    power += dot(Row(grad, row), Row(grad, row)) * Spread(tables.embedding, pack, false).median / grad.cols / rows;
  }

  // Fills `d_hidden`, and returns its variance over what is allowed.
  const auto differentiate = [&](const WeightedSample& drawn) {
    const Sample& sample = drawn.sample;
    const Buffer<float> products(sample.count);
    const auto product = [&](const Entry& entry) -> float& { return products()[&entry - sample.entries]; };
    // They are taken from the top word's, which keeps the digits of a sharp softmax.
    float at_top[kTailBlock];
    for (Index row = 0; row < rows; ++row) at_top[row] = exact_product(Row(grad, row), Row(tables.embedding, top[row]));
    sample.gather(threads, tables.embedding, [&](Index, const Entry* entry, const Entry*) {
      product(*entry) = exact_product(Row(grad, entry->row), Row(tables.embedding, entry->word)) - at_top[entry->row];
      return 1;
    });
    double means[kTailBlock] = {}, size = 0;
    for (const Entry& entry : sample) means[entry.row] += entry.weight * product(entry);
    for (const Entry& entry : sample) product(entry) = scale * entry.weight * (product(entry) - means[entry.row]);
    sum_entries(threads, sample, tables.projection.weight, top, d_hidden.slice(0, rows), product);
    for (Index row = 0; row < rows; ++row) size += dot(Row(d_hidden, row), Row(d_hidden, row));
    const double unit = drawn.threshold * scale;
    const double variance =
        variance_of(sample, {tables.projection.weight, pack, true}, top, rows, unit * unit * power, product);
    return excess_of(variance, size * square(pack.gradient_tolerance()), pack, rows,
                     [&] { return stock_variance(drawn, tables.projection.weight, rows, scale, product); });
  };

  const SampleRecord record(floats);
  WeightedSample saved = {{record.entries, record.header.count}, record.header.threshold};
  if (saved.sample.count) {
    for (Index row = 0; row < rows; ++row) saved.lse[row] = soft.lse.at<float>(row);
    const double excess = differentiate(saved);
    if (excess <= 1 || !(excess < 1e6)) return excess <= 1;
    saved.threshold = lowered(saved.threshold, 2 * excess);
  }
  Proposal proposal(threads, hidden, tables.projection, pack);
  return sample_until_within(proposal, saved.threshold, differentiate);
}

}  // namespace
}  // namespace aelfast
