// Adds one span's share of G = J J^T to the lower triangle of a float64 sum.
//
// The span is cut into chunks of columns that stay in cache, so J is read from memory once. The
// triangle is cut into tiles whose sums stay in registers for a whole chunk. While the tiles work
// on one chunk they prefetch the next, so that arithmetic and memory traffic overlap.

// Flush to float64 this often, so that rounding does not grow with n; more often costs speed.
constexpr int64_t kAdditionsPerFlush = 256;

// A chunk takes 2 KB of each row, which on Zen 3 was up to a tenth faster than 4 or 8 KB.
// Processors with AVX-512 have a larger second-level cache, and gain from longer chunks while this
// one and the next fit it together.
constexpr int64_t kShortChunkBytes = 2048;
constexpr int64_t kCachedBytes = kVectorBytes == 64 ? 320 * 1024 : 0;

// A tile prefetches this many times along one row, and then asks where to go on.
constexpr int64_t kBurst = 32;

// A tile prefetches once for about this many bytes of products. That covers every line of J from
// 11 rows up; with fewer, the hardware prefetcher does the rest.
constexpr int kBytesPerPrefetch = 6 * 64;

constexpr int prefetches_per_vector(int products) {
  const int bytes = products * kVectorBytes;
  return bytes > 3 * kBytesPerPrefetch ? 4 : bytes > kBytesPerPrefetch ? 2 : 1;
}

// Walks the next chunk row by row, spread evenly over the work on this one. Asking any faster
// than memory can deliver stalls the arithmetic.
struct Prefetcher {
  const Row* row;
  const Row* last;
  int64_t offset;  // of the next chunk in each row; all in bytes
  int64_t length;
  int64_t step;  // per prefetch
  int64_t done = 0;

  ROBGRAD_INLINE uintptr_t next_burst() {
    if (done >= length) {
      done = row == last ? length - step * kBurst : 0;
      row += row != last;
    }
    const uintptr_t address = reinterpret_cast<uintptr_t>(row->data) + offset + done;
    done += step * kBurst;
    return address;
  }
};

struct Chunk {
  const void* const* sources;
  const int* tasks;
  int rows;
  int64_t length;
  GramSums sums;
  Prefetcher next;
};

ROBGRAD_INLINE int64_t entry_of(const Chunk& chunk, int i, int j) {
  return int64_t{chunk.tasks[j]} * chunk.sums.tasks + chunk.tasks[i];
}

template <class T>
ROBGRAD_INLINE void flush(const Chunk& chunk, int i, int j, Vector<T> products) {
  const int64_t at = entry_of(chunk, i, j);
  const double term = sum_lanes<Real<T>>(products), before = chunk.sums.total[at];
  const double after = chunk.sums.total[at] = before + term;
  if constexpr (std::is_same_v<T, double>) {
    const double added = after - before;
    chunk.sums.carry[at] += (before - (after - added)) + (term - added);
  }
}

// Flushes a tile's first four rows together where it can, and returns how many rows it took.
template <class T, int kRows, int kColumns>
ROBGRAD_INLINE int flush_four_rows(const Chunk& chunk, int row, int column,
                                   const Vector<T> (&products)[kRows][kColumns]) {
  if constexpr (kRows >= 4 && kLanes<T> > 1 && !std::is_same_v<T, double>) {
    if (chunk.tasks[row + 3] - chunk.tasks[row] != 3) return 0;  // a task between has no gradient
    ROBGRAD_UNROLL
    for (int j = 0; j < kColumns; ++j) {
      add_lane_sums(chunk.sums.total + entry_of(chunk, row, column + j), products[0][j],
                    products[1][j], products[2][j], products[3][j]);
    }
    return 4;
  }
  return 0;
}

// Rows [row, row + kRows) against rows [column, column + kColumns). On the diagonal the two ranges
// are the same, and only the pairs on one side of it are formed.
template <class T, int kRows, int kColumns, bool kDiagonal>
void add_tile(Chunk& chunk, int row, int column) {
  const T* left[kRows];
  const T* right[kColumns];
  for (int i = 0; i < kRows; ++i) left[i] = static_cast<const T*>(chunk.sources[row + i]);
  for (int j = 0; j < kColumns; ++j) right[j] = static_cast<const T*>(chunk.sources[column + j]);

  constexpr int kPrefetches =
      prefetches_per_vector(kDiagonal ? kRows * (kRows + 1) / 2 : kRows * kColumns);
  const int64_t step = chunk.next.step;
  Vector<T> products[kRows][kColumns] = {};
  for (int64_t at = 0; at < chunk.length;) {
    uintptr_t ahead = chunk.next.next_burst();
    for (const int64_t end = std::min(chunk.length, at + kBurst / kPrefetches * kStep<T>); at < end;
         at += kStep<T>) {
      ROBGRAD_UNROLL
      for (int k = 0; k < kPrefetches; ++k, ahead += step) prefetch(ahead);
      decltype(load(right[0])) held[kColumns];
      ROBGRAD_UNROLL
      for (int j = 0; j < kColumns; ++j) held[j] = load(right[j] + at);
      ROBGRAD_UNROLL
      for (int i = 0; i < kRows; ++i) {
        const auto values = kDiagonal ? held[i % kColumns] : load(left[i] + at);
        ROBGRAD_UNROLL
        for (int j = kDiagonal ? i : 0; j < kColumns; ++j) {
          products[i][j] = multiply_add(products[i][j], values, held[j]);
        }
      }
    }
  }

  const int flushed = kDiagonal ? 0 : flush_four_rows<T>(chunk, row, column, products);
  ROBGRAD_UNROLL
  for (int i = 0; i < kRows; ++i) {
    if (i < flushed) continue;
    ROBGRAD_UNROLL
    for (int j = kDiagonal ? i : 0; j < kColumns; ++j) {
      flush<T>(chunk, row + i, column + j, products[i][j]);
    }
  }
}

// These two pick the widest tile that fits in what is left of the triangle.
template <class T, int kSize = kTileRows>
void add_diagonal_tile(Chunk& chunk, int row) {
  if constexpr (kSize > 1) {
    if (chunk.rows - row < kSize) return add_diagonal_tile<T, kSize - 1>(chunk, row);
  }
  add_tile<T, kSize, kSize, true>(chunk, row, row);
}

template <class T, int kColumns = kTileColumns>
void add_off_diagonal_tile(Chunk& chunk, int row, int column, int columns) {
  if constexpr (kColumns > 1) {
    if (columns < kColumns) {
      return add_off_diagonal_tile<T, kColumns - 1>(chunk, row, column, columns);
    }
  }
  add_tile<T, kTileRows, kColumns, false>(chunk, row, column);
}

int tiles_beside_diagonal(int rows, int row) {
  return (std::max(rows - row - kTileRows, 0) + kTileColumns - 1) / kTileColumns;
}

template <class T>
void add_triangle(Chunk& chunk) {
  for (int row = 0; row < chunk.rows; row += kTileRows) {
    add_diagonal_tile<T>(chunk, row);
    // Equal widths: a narrow last tile would spend its time on loads.
    int column = row + kTileRows;
    for (int tiles = tiles_beside_diagonal(chunk.rows, row); tiles > 0; --tiles) {
      const int columns = (chunk.rows - column) / tiles;
      add_off_diagonal_tile<T>(chunk, row, column, columns);
      column += columns;
    }
  }
}

Prefetcher prefetcher_for(const Block& block, int64_t begin, int64_t longest, int64_t step) {
  const int64_t size = item_size(block.dtype);
  return {block.rows.data(), &block.rows.back(), begin * size,
          std::min(longest, block.size - begin) * size, step};
}

template <class T>
void add_gram_as(const Span& span, const GramSums& sums, Scratch& scratch) {
  const Block& block = span.block;
  const int rows = static_cast<int>(block.rows.size());
  if (rows == 0) return;
  const int64_t bytes = std::clamp(kCachedBytes / rows / 256 * 256, kShortChunkBytes, kChunkBytes);
  constexpr int kCachedItem = sizeof(Vector<T>) / kStep<T>;  // in bytes, once widened
  constexpr bool kWidens = kCachedItem > sizeof(T);
  const int64_t longest = std::min<int64_t>(bytes / kCachedItem, kAdditionsPerFlush * kLanes<T>);
  // Where several tiles read a 16-bit row, it is widened once for all of them.
  const bool widened = kWidens && rows > kTileRows;
  // An eighth faster than an even spread, since a burst that ends a row is partly wasted.
  const int64_t spread = 2 * kBytesPerPrefetch * sizeof(T) / kCachedItem * 9 / 8 / (rows + 1) + 1;
  const int64_t step = std::min<int64_t>(spread, 64);  // no cache line is skipped

  for (int64_t begin = span.begin, count; begin < span.end; begin += count) {
    // Equal chunks: a short last one would leave no time to prefetch what follows it.
    const int64_t remaining = span.end - begin, chunks = (remaining + longest - 1) / longest;
    count = next_chunk(remaining, (remaining / chunks + 63) / 64 * 64, kStep<T>);
    const int64_t length = std::max<int64_t>(count, kStep<T>);
    for (int i = 0; i < rows; ++i) {
      void* room = scratch.chunk(widened ? rows : i);
      const T* source = view_chunk<T>(block.rows[i], block.dtype, begin, count, length, room);
      scratch.sources[i] = source;
      if constexpr (kWidens) {
        if (!widened) continue;
        Real<T>* wide = static_cast<Real<T>*>(scratch.chunk(i));
        for (int64_t at = 0; at < length; at += kLanes<T>) store(wide + at, load(source + at));
        scratch.sources[i] = wide;
      }
    }
    const Prefetcher next = begin + count + kStep<T> > block.size && span.following
                                ? prefetcher_for(*span.following, 0, longest, step)
                                : prefetcher_for(block, begin + count, longest, step);
    Chunk chunk{scratch.sources.data(), block.tasks.data(), rows, length, sums, next};
    if (widened) {
      add_triangle<Real<T>>(chunk);
    } else if constexpr (kWidens) {
      add_diagonal_tile<T>(chunk, 0);
    } else {
      add_triangle<T>(chunk);
    }
  }
}
