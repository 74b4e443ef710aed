#include "shim/recorder/value.h"

#include <mutex>
#include <set>
#include <utility>

namespace meshwright {
namespace {

std::atomic<int64_t> weight_bytes = 0;
std::atomic<int64_t> cells_made = 0;

template <class T>
const T* interned(const T& item) {
  static auto& known = *new std::set<T>();
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  return &*known.insert(item).first;
}

}  // namespace

std::string Site::describe() const {
  auto spell = [](const Line& line) { return concat(*line.file, ':', line.number); };
  std::string text = "an unknown line";
  if (script.file != nullptr) {
    text = library.file == nullptr ? spell(script) : concat(spell(script), ", by way of ", spell(library));
  } else if (library.file != nullptr) {
    text = spell(library);
  }
  return backward ? text + ", in its backward pass" : text;
}

Value::~Value() {
  if (resident) resident->session->release(resident->handle);
}

// A recipe can be a chain of many thousands of nodes, too long to free by recursion.
Node::~Node() {
  std::vector<ValuePtr> doomed = std::move(inputs);
  while (!doomed.empty()) {
    const ValuePtr value = std::move(doomed.back());
    doomed.pop_back();
    if (value.use_count() != 1 || value->producer.use_count() != 1) continue;
    for (ValuePtr& input : std::exchange(value->producer->inputs, {})) doomed.push_back(std::move(input));
  }
}

Cell::Cell() : id_(cells_made++) {}

int64_t Cell::next_id() { return cells_made; }

void Cell::assign(ValuePtr value, const Geometry* base) {
  if (value) {
    ++value->holders;
    value->written_to = id_;
    if (value_) value_->replaced_in = id_;
  }
  if (value_) --value_->holders;
  value_ = std::move(value);
  base_ = base;
  ++assignments_;
  if (weight_) mark_weight();
}

int64_t Cell::all_weight_bytes() { return weight_bytes; }

void Cell::mark_weight() {
  weight_ = true;
  if (value_) value_->weight = value_->tainted = true;
  const int64_t bytes = value_ ? value_->bytes() : 0;
  weight_bytes += bytes - std::exchange(counted_bytes_, bytes);
}

const Geometry* intern(const Geometry& geometry) { return interned(geometry); }

const Module* intern(const Module& module) { return interned(module); }

const std::string* intern(const std::string& file) { return interned(file); }

}  // namespace meshwright
