// Splits a tile's probabilities into heavy entries, which are summed exactly, and a light remainder, which its
// tile's mean rows stand in for. Tiles with many heavy entries are left to the dense sweep.
#pragma once

#include "entries.h"
#include "soft_embed.h"

namespace aelfast {
namespace {

constexpr Index kProbes = 16;  // A sketch has three sets of this many columns.

// What a forward pass over one group of rows leaves for the backward pass, laid out in their rows of the record.
// Entries get the room that the rest leaves, which is at most 48 bytes for each tile and row.
struct Record {
  struct Head {
    int32_t first_entry;  // -1 if the tile was dense.
    WordSet words;        // Those that have an entry in any row.
  };
  struct Share {
    float unit;  // What turns the entries' values into probabilities. Until the end, the peak they were taken at.
    float light;
    int32_t entries;
  };
  struct Remainder {
    float tilt;      // Its rows of the weight, less their tiles' means, sum to about tilt * hidden / scale.
    float jacobian;  // The squared Frobenius norm of the error that it leaves in d expected / d hidden, unscaled.
  };

  int32_t& in_use;
  Remainder* remainders;
  Head* heads;
  Share* shares;
  Entry* entries;
  Index rows, room;

  Record(const Matrix& bytes, Index tiles)
      : in_use(*(int32_t*)bytes.data),
        remainders((Remainder*)(&in_use + 1)),
        heads((Head*)(remainders + bytes.rows)),
        shares((Share*)(heads + tiles)),
        entries((Entry*)(shares + tiles * bytes.rows)),
        rows(bytes.rows),
        room((Entry*)bytes.address(bytes.rows) - entries) {}

  Share* of(Index tile) const { return shares + tile * rows; }
};

// The forward sweep's shortcut. An entry is heavy if its probability may be above `threshold`.
template <class E>
class Splitter {
 public:
  Splitter(const Vocabulary& vocabulary, const Tables& tables, const Digest& digest, const Record& record,
           float threshold)
      : vocabulary_(vocabulary),
        embedding_(tables.embedding),
        digest_(digest),
        record_(record),
        threshold_(threshold),
        sketches_(vocabulary.parts, record.rows, digest.sketch),
        threads_(1, vocabulary.parts) {}

  // Every thread looks at the commonest words first, to learn what is light.
  void start(Index part, const Logits<E>& logits, const Softmax& softmax) const {
    Thread& mine = *threads_(part) = {share(record_.room, part, vocabulary_.parts)};
    sketches_.start(part);
    Ahead nothing;
    const Tile tile = vocabulary_.tile(0);
    const Scores scores = logits(part, tile, logits.open(part, tile), 0, nothing);
    float peaks[kGroup];
    scores.maxima(peaks);
    const Lanes shift = load<Lanes>(peaks);
    Lanes total = {};
    scores.each([&](Index w, Index row, int v) { total.v[v] += exp(scores.get(w, row) - shift.v[v]); });
    store(mine.least_total, total);
    for (Index row = 0; part && row < scores.rows; ++row) softmax.assume(part, row, peaks[row]);
  }

  void shrink(Index part, Index row, float factor) const {
    Thread& mine = *threads_(part);
    const Row sketch = sketches_.sum(part, row);
    sketch.fill([&](Index i) { return sketch.get(i) * factor; });
    mine.least_total[row] *= factor, mine.tilt[row] *= factor, mine.energy[row] *= factor * factor;
  }

  bool take(Index part, const Tile& tile, const Scores& scores, const Softmax& softmax, const WordSum<E>& others,
            Ahead& ahead) const {
    Thread& mine = *threads_(part);
    Record::Head& head = record_.heads[tile.index] = {-1, {}};
    Record::Share* const shares = record_.of(tile.index);
    float limits[kGroup] = {};
    bool has_top = false;
    for (Index row = 0; row < scores.rows; ++row) {
      const Peak peak = softmax.of(part, row);
      has_top |= tile.has(peak.top);
      limits[row] = threshold_ * (mine.least_total[row] > peak.rest ? mine.least_total[row] : peak.rest);
      shares[row] = {peak.peak, 0, 0};
    }
    WordSet heavy[kGroup];
    float mean_log[kGroup];
    survey(scores, limits, Row(digest_.energy, tile.index).get(0)[0], heavy, mean_log, mine.energy);
    Index count = 0;
    for (Index row = 0; row < scores.rows; ++row) count += heavy[row].size();
    const bool fetched = mine.fetching;
    mine.fetching = true;
    if (has_top || count > mine.room.count || count * kDenseFrom > scores.words * scores.rows) return false;

    head.first_entry = mine.room.first;
    Entry* const entries = record_.entries + head.first_entry;
    mine.room = {mine.room.first + count, mine.room.count - count};
    for (Index row = 0, next = 0; row < scores.rows; ++row) {
      heavy[row].each([&](Index w) { entries[next++] = Entry::of(w, scores.at(w, row)), scores.at(w, row) = 0; });
      shares[row].entries = heavy[row].size();
      for (Index i = 0; i < kTile / 32; ++i) head.words.bits[i] |= heavy[row].bits[i];
    }
    const Matrix embedding = tile.of(embedding_);
    if (!fetched) head.words.each([&](Index w) { fetch_row(embedding, w); });
    weigh(scores, mean_log, shares, mine.tilt);
    ahead.want(tile.coming(digest_.sketch, 0, 1));
    if ((mine.fetching = 2 * head.words.size() > kTile)) ahead.want(tile.coming(embedding_, 0, 1));
    sketches_.add(part, tile, 0, scores, ahead);
    for (Index row = 0, next = 0; row < scores.rows; next += shares[row++].entries)
      if (shares[row].entries)
        add_rows(entries + next, shares[row].entries, embedding, (float*)others.sum(part, row).data);
    return true;
  }

  // Leaves the row's totals, as probabilities, with thread 0.
  void finish(Index row, const Peak& peak) const {
    const float unit = 1 / (1 + peak.rest);
    Thread& all = *threads_(0);
    for (Index part = 1; part < vocabulary_.parts; ++part)
      all.tilt[row] += threads_(part)->tilt[row], all.energy[row] += threads_(part)->energy[row];
    sketches_.write(row, sketches_.sum(0, row));
    shrink(0, row, unit);
    all.top[row] = unit;
    float seen = kNaN, factor = 0;
    for (Index tile = 0; tile < vocabulary_.tiles; ++tile) {
      Record::Share& share = record_.of(tile)[row];
      if (share.unit != seen) seen = share.unit, factor = __builtin_expf(seen - peak.peak) * unit;
      share.unit = factor, share.light *= factor;
    }
  }

  // After the sweep: the light entries' sum of the sketch, and of p * (log p - its tile's mean); the sum of
  // p² * energy over all words but the top one; and the top word's probability.
  Row sketch(Index row) const { return sketches_.sum(0, row); }
  float tilt(Index row) const { return threads_(0)->tilt[row]; }
  float energy(Index row) const { return threads_(0)->energy[row]; }
  float top(Index row) const { return threads_(0)->top[row]; }

#ifdef AELFAST_AMX
  static constexpr Index kDenseFrom = 16;
#else
  static constexpr Index kDenseFrom = 4;  // An entry costs about as much as this many of a dense tile.
#endif

 private:
  struct Thread {
    Range room;     // For entries.
    bool fetching;  // Whether the next tile's embeddings are on their way.
    float least_total[kGroup], tilt[kGroup], energy[kGroup], top[kGroup];
  };

  // A float's bits are nearly linear in its logarithm. The estimate of the error covers the difference.
  static AELFAST_INLINE Vec rough_log(Vec value) {
    return __builtin_convertvector((Mask)value, Vec) * (0x1p-23f / kLog2E);
  }

  static void survey(const Scores scores, const float* limits, float energy, WordSet* heavy, float* mean_log,
                     float* energies) {
    for (Index row = 0; row < scores.rows; row += kLanes) {
      const Vec limit = load(limits + row);
      Vec squares = {}, logs = {};
      for (Index i = 0; i < kTile / 32; ++i) {
        Mask found = {};
        for (Index w = smaller(scores.words, 32 * i + 32) - 1; w >= 32 * i; --w) {
          const Vec mass = scores.get(w, row);
          found = (Mask)((Bits)found << 1) - (mass > limit);
          squares += mass * mass, logs += rough_log(mass);
        }
        for (Index lane = 0; lane < kLanes; ++lane) heavy[row + lane].bits[i] = found[lane];
      }
      store(mean_log + row, logs / float(scores.words));
      store(energies + row, load(energies + row) + squares * energy);
    }
  }

  static void weigh(const Scores scores, const float* mean_log, Record::Share* shares, float* tilts) {
    for (Index row = 0; row < scores.rows; row += kLanes) {
      const Vec mean = load(mean_log + row);
      Vec light = {}, tilt = {};
      for (Index w = 0; w < scores.words; ++w) {
        const Vec mass = scores.get(w, row);
        light += mass, tilt += mass * (rough_log(mass) - mean);
      }
      store(tilts + row, load(tilts + row) + tilt);
      for (Index lane = 0; lane < smaller(kLanes, scores.rows - row); ++lane) shares[row + lane].light = light[lane];
    }
  }

  const Vocabulary& vocabulary_;
  const Matrix embedding_;
  const Digest& digest_;
  const Record& record_;
  const float threshold_;
  const WordSum<E> sketches_;
  const Buffer<Thread> threads_;
};

// The backward sweep's shortcut: the recorded entries, with no logits to form again.
template <class E>
class Replayer {
 public:
  Replayer(const Tables& tables, const Record& record, const Matrix& grad)
      : tables_(tables), record_(record), grad_(round_up(grad.cols, kPairs), grad.rows) {
    for (Index row = 0; row < grad.rows; ++row) {
      memset(grad_(row), 0, 2 * round_up(grad.cols, kPairs));
      memcpy(grad_(row), grad.address(row), 2 * grad.cols);
    }
  }

  bool take(Index part, const Tile& tile, const float* mean_gain, const WordSum<E>& d_hidden) const {
    const Record::Head& head = record_.heads[tile.index];
    if (head.first_entry < 0) return false;
    Index coming[kTile], wanted = 0, fetched = 0;
    if (tile.next.count)
      record_.heads[tile.next.first / kTile].words.each([&](Index w) { coming[wanted++] = tile.next.first + w; });

    const Matrix weight = tile.of(tables_.projection.weight), embedding = tile.of(tables_.embedding);
    const Entry* entries = record_.entries + head.first_entry;
    for (Index row = 0; row < record_.rows; ++row) {
      for (; fetched * record_.rows < (row + 1) * wanted; ++fetched)
        fetch_row(tables_.embedding, coming[fetched]), fetch_row(tables_.projection.weight, coming[fetched]);
      const Record::Share share = record_.of(tile.index)[row];
      if (!share.entries) continue;
      const float unit = share.unit * tables_.projection.scale;
      Entry d_logits[kTile];
      for (Index e = 0; e < share.entries; ++e) {
        const float gain = dot_pairs((const char*)grad_(row), embedding.data + 2 * entries[e].word() * embedding.stride,
                                     embedding.cols);
        d_logits[e] = Entry::of(entries[e].word(), entries[e].value() * unit * (gain - mean_gain[row]));
      }
      add_rows(d_logits, share.entries, weight, (float*)d_hidden.sum(part, row).data);
      entries += share.entries;
    }
    return true;
  }

 private:
  const Tables& tables_;
  const Record& record_;
  const Buffer<uint16_t> grad_;
};

}  // namespace
}  // namespace aelfast
