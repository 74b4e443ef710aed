#include "shim/recorder/tape/value.h"

#include <mutex>
#include <set>
#include <utility>
#include "base/text.h"

namespace meshwright {
namespace {

std::atomic<int64_t> weight_bytes = 0;
std::atomic<int64_t> cells_made = 0;
std::atomic<int64_t> values_made = 0;

template <class T>
const T* interned(const T& item) {
  static auto& known = *new std::set<T>();
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  return &*known.insert(item).first;
}

}  // namespace

std::string Site::describe() const {
  auto spell = [](const Line& line) { return concat(printable(*line.file), ':', line.number); };
  std::string text = "an unknown line";
  if (script.file != nullptr) {
    text = library.file == nullptr ? spell(script) : concat(spell(script), ", by way of ", spell(library));
  } else if (library.file != nullptr) {
    text = spell(library);
  }
  return backward ? text + ", in its backward pass" : text;
}

std::vector<GeometryPtr> Call::outputs() const {
  std::vector<GeometryPtr> all;
  for (const Operand& operand : operands) {
    if (operand.writes) all.push_back(operand.replaces ? operand.view : operand.base);
  }
  all.insert(all.end(), results.begin(), results.end());
  return all;
}

int Call::scalar_count() const {
  auto is_input = [](const Arg& arg) { return std::holds_alternative<ScalarInput>(arg); };
  return static_cast<int>(std::ranges::count_if(op.args, is_input)) + (op.seed_slot >= 0 ? 1 : 0);
}

Value::Value(GeometryPtr shape) : geometry(std::move(shape)), id{-++values_made} {}

void Value::come_from(const std::shared_ptr<Node>& node, int output) {
  producer = node;
  id = {node->note.sequence, output};
  auto is_tainted = [](const ValuePtr& input) { return input && input->tainted; };
  tainted = tainted || node->call->random || std::ranges::any_of(node->inputs, is_tainted);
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

void Cell::assign(ValuePtr value, const GeometryPtr& base) {
  if (value) {
    ++value->holders;
    value->written_to = id_;
    if (value_) value_->replaced_in = id_;
  }
  if (value_) --value_->holders;
  base_ = base;
  value_ = std::move(value);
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

// A script may use new shapes or offsets without end, so the table drops those that nothing else refers to.
GeometryPtr intern(const Geometry& geometry) {
  constexpr size_t kLeastSwept = 1 << 12;
  static auto& known = *new std::map<std::reference_wrapper<const Geometry>, GeometryPtr, std::less<Geometry>>();
  static size_t next_sweep = kLeastSwept;
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  if (const auto found = known.find(geometry); found != known.end()) return found->second;
  if (known.size() >= next_sweep) {
    std::erase_if(known, [](const auto& entry) { return entry.second.use_count() == 1; });
    next_sweep = std::max(kLeastSwept, 2 * known.size());
  }
  const auto made = std::make_shared<const Geometry>(geometry);
  return known.emplace(*made, made).first->second;
}

const Module* intern(const Module& module) { return interned(module); }

const std::string* intern(const std::string& file) { return interned(file); }

}  // namespace meshwright
