#include "adapter.h"

namespace isoserve {

void multiply_adapted(Device& device, std::span<Product> products, const Matrix& next) {
  // A row that an adapter adds to.
  struct Use {
    int product;
    Adapter::Factors factors;
    int row;
  };
  std::vector<Use> uses;
  size_t floats = 0, rows = 0;
  for (int i = 0; i < int(products.size()); rows += products[i++].rows) {
    const Product& op = products[i];
    for (int row = 0; op.adapters && row < op.rows; ++row) {
      if (!op.adapters[row]) continue;
      auto found = op.adapters[row]->factors.find(op.matrix);
      if (found == op.adapters[row]->factors.end()) continue;
      uses.push_back({i, found->second, row});
      floats += Tensor::stride_for(found->second.a->outputs) + Tensor::stride_for(found->second.b->outputs);
    }
  }
  if (uses.empty()) return multiply(device, products, next);

  auto key = [](const Use& use) { return std::pair(use.product, reinterpret_cast<uintptr_t>(use.factors.a)); };
  std::ranges::sort(uses, {}, key);
  std::vector<const float*> additions(rows);
  std::vector<int> picks(uses.size());
  std::vector<Product> downs, ups;
  float* space = device.for_adapters.get<float>(floats);
  auto use = uses.begin();
  const float** own = additions.data();
  for (int i = 0; i < int(products.size()); own += products[i++].rows) {
    Product& op = products[i];
    op.additions = own;
    while (use != uses.end() && use->product == i) {
      int count = int(std::ranges::upper_bound(use, uses.end(), key(*use), {}, key) - use);
      auto [a, b] = use->factors;
      Tensor low = {space, a->outputs}, added = {low.row(count), b->outputs};
      space = added.row(count);
      int* picked = &picks[use - uses.begin()];
      downs.push_back({.matrix = a, .rows = count, .input = op.input, .output = low, .norm = op.norm, .picks = picked});
      ups.push_back({b, count, low, added});
      for (int r = 0; r < count; ++r, ++use) {
        picked[r] = op.picks ? op.picks[use->row] : use->row;
        own[use->row] = added.row(r);
      }
    }
  }
  multiply(device, downs, *ups[0].matrix);
  multiply(device, ups, *products[0].matrix);
  multiply(device, products, next);
}

}  // namespace isoserve
