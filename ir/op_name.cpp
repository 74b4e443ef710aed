#include "ir/op_name.h"

#include <memory>
#include <mutex>
#include <ostream>
#include <unordered_map>

namespace meshwright {

OpName::OpName(std::string_view text) {
  static auto& records = *new std::unordered_map<std::string_view, Record*>();
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  if (const auto known = records.find(text); known != records.end()) {
    record_ = known->second;
    return;
  }
  record_ = new Record{std::string(text)};
  const std::string_view whole = record_->text;
  const std::string_view stem = whole.substr(0, whole.find('.'));
  record_->in_place = stem.ends_with('_') && !stem.ends_with("__");
  record_->family = stem.substr(0, stem.size() - (record_->in_place ? 1 : 0));
  record_->overload = whole.substr(std::min(stem.size() + 1, whole.size()));
  records[whole] = record_;
}

std::ostream& operator<<(std::ostream& out, const OpName& name) { return out << name.text(); }

}  // namespace meshwright
