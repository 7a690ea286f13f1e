#include "attention_plan.h"

#include <algorithm>

#include "maths.h"

namespace isoserve {

void AttentionPlan::build(const Batch& batch, bool logits_rows_only, int heads_per_kv, int table, int window,
                          bool sees_ahead, int least_tiles) {
  queries.clear(), segments.clear(), tiles.clear();
  table_ = table;
  int count = batch.count(logits_rows_only);
  auto index = [&](int output) { return logits_rows_only ? batch.logits_rows[output] : output; };

  // One sequence's outputs, and the entries [first_page, end_page) of its page table that they attend to.
  struct Run {
    int first, end, first_page, end_page;
    const int32_t* pages;
  };
  std::vector<Run> runs;
  for (int output = 0; output < count; ++output) {
    int position = batch.rows[index(output)].position;
    const int32_t* pages = batch.page_table(index(output), table);
    if (runs.empty() || runs.back().pages != pages)
      runs.push_back({output, output, first_visible(position, window) / kPageTokens, 0, pages});
    runs.back().end = output + 1;
    runs.back().end_page = ceil_div(batch.visible(index(output), sees_ahead), kPageTokens);
  }
  // Sorting by page table puts sequences next to those that they share the most with.
  std::sort(runs.begin(), runs.end(), [](const Run& a, const Run& b) {
    return std::lexicographical_compare(a.pages + a.first_page, a.pages + a.end_page, b.pages + b.first_page,
                                        b.pages + b.end_page);
  });
  // Where two sequences stop sharing pages, or 0 if they share none. Only pages that both attend to count.
  auto end_of_shared_pages = [](const Run& a, const Run& b) {
    int first = std::max(a.first_page, b.first_page), end = std::min(a.end_page, b.end_page);
    if (first >= end || a.pages[first] != b.pages[first]) return 0;
    return int(std::mismatch(a.pages + first, a.pages + end, b.pages + first).first - a.pages);
  };

  const Run* previous = nullptr;
  for (const Run& run : runs) {
    int common = previous ? end_of_shared_pages(run, *previous) * kPageTokens : 0;
    for (int output = run.first; output < run.end; ++output) {
      int visible = batch.visible(index(output), sees_ahead),
          hidden = first_visible(batch.rows[index(output)].position, window);
      for (int head = 0; head < heads_per_kv; ++head) {
        int shared = queries.empty() ? 0 : std::min({common, visible, queries.back().visible});
        queries.push_back({index(output), output, head, hidden, visible, shared});
        common = std::numeric_limits<int>::max();
      }
    }
    previous = &run;
  }

  int total = int(queries.size()), height = std::clamp(total / least_tiles, 1, kTileRows);
  for (int first = 0; first < total; first += height) {
    int end = std::min(first + height, total), first_segment = int(segments.size());
    add_segments(batch, first, first, end, 0);
    tiles.push_back({first, end - first, first_segment, int(segments.size())});
  }
}

// Adds segments for the pages that all these queries share, and then recurses into each subset that shares more.
void AttentionPlan::add_segments(const Batch& batch, int tile_first, int first, int end, int from) {
  int to = queries[first].visible;
  for (int i = first + 1; i < end; ++i) to = std::min(to, queries[i].shared);
  add_visible(batch, tile_first, first, end, from, to);
  if (end - first == 1) return;
  for (int i = first + 1, start = first; i <= end; ++i)
    if (i == end || queries[i].shared == to) add_segments(batch, tile_first, start, i, to), start = i;
}

// Adds segments for the positions [from, to). Queries whose windows start early get segments of their own, up to
// the position where the last window starts.
void AttentionPlan::add_visible(const Batch& batch, int tile_first, int first, int end, int from, int to) {
  auto add = [&](int start, int stop, int hidden, int until) {
    if (std::max(from, hidden) < until)
      segments.push_back({start - tile_first, stop - start, std::max(from, hidden), until,
                          batch.page_table(queries[start].row, table_), hidden >= from});
  };
  int latest = 0;
  for (int i = first; i < end; ++i) latest = std::max(latest, queries[i].hidden);
  for (int i = first + 1, start = first; latest > from && i <= end; ++i)
    if (i == end || queries[i].hidden != queries[start].hidden)
      add(start, i, queries[start].hidden, std::min(latest, to)), start = i;
  add(first, end, latest, to);
}

}  // namespace isoserve
