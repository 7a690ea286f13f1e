// From a row of logits to a token. A sampler keeps no state: it reads the sequence's tokens each time.
#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "batch.h"
#include "memory.h"

namespace isoserve {

struct Choice {
  // -1 if a logit isn't finite, and -2 if the masks leave no token.
  int token;
  // If logprobs were asked for: the token itself, then the others.
  std::vector<int> ids, ranks;
  std::vector<float> values;
};

struct Sampler {
  int prompt_length, min_tokens, top_k;
  int64_t seed;
  double temperature, top_p, min_p, repetition_penalty, frequency_penalty, presence_penalty;
  std::vector<std::pair<int, float>> logit_bias;
  std::vector<int> stop_tokens;  // Banned until min_tokens.
  std::optional<std::vector<int>> allowed_tokens;
  std::vector<std::vector<int>> bad_words;
  std::optional<int> logprobs, prompt_logprobs;
  std::vector<int> logprob_tokens;
  // Whether to report values after masks, penalties and cuts, and whether logits in place of logprobs.
  bool processed, report_logits;

  // Earlier replies, each after a -1. A token that would go on with a run of n of them loses
  // weight * curve[n - 1], at most. The -1 counts in a run that starts with the reply.
  std::vector<int> history;
  std::vector<float> history_weights, history_curve;

  // What a grammar allows after each position from `grammar_position` on: a bit for each token.
  std::vector<std::vector<uint32_t>> grammar_masks;
  int grammar_position;

  // The largest token id that the fields above name. `check` sets it.
  int largest_id;

  // Refuses fields that `choose` can't work with.
  void check();
  // Refuses ids that `choose` would use as indexes, up to a row at position `length - 1`, but for the rows' own.
  void check_ids(int vocabulary, const int32_t* tokens, int length) const;

  // Scores the next token of a prompt, or draws one. The logits, with room for whole groups, are used up.
  Choice choose(float* logits, int vocabulary, const Row& row, Scratch& scratch) const;
};

}  // namespace isoserve
