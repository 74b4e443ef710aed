#pragma once

#include <atomic>
#include <functional>
#include <iosfwd>
#include <string>
#include <string_view>

namespace meshwright {

struct OpDefinition;

// An op's name with its overload, such as aten::add.Tensor. Equal names share one record, which remembers their
// definition, so a name is cheap to copy and to look up. It cannot be compared with text: ask ops/ what an op is.
class OpName {
 public:
  OpName() : OpName(std::string_view()) {}
  OpName(std::string_view text);
  OpName(const char* text) : OpName(std::string_view(text)) {}
  OpName(const std::string& text) : OpName(std::string_view(text)) {}

  const std::string& text() const { return record_->text; }
  // Without the overload, and without the trailing underscore of an in-place op.
  std::string_view family() const { return record_->family; }
  std::string_view overload() const { return record_->overload; }
  bool in_place() const { return record_->in_place; }
  // Null until definition_of has found it.
  std::atomic<const OpDefinition*>& definition() const { return record_->definition; }

  bool operator==(const OpName&) const = default;
  bool operator==(const char*) const = delete;

 private:
  struct Record {
    std::string text;
    std::string_view family;
    std::string_view overload;
    bool in_place = false;
    std::atomic<const OpDefinition*> definition = nullptr;
  };

  Record* record_;
};

std::ostream& operator<<(std::ostream& out, const OpName& name);

}  // namespace meshwright
