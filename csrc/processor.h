// Which of our instruction sets this processor can run.
#pragma once

#include <vector>

namespace isoserve {

// Of those that were built. The fastest comes first.
std::vector<const char*> instruction_sets();

}  // namespace isoserve
