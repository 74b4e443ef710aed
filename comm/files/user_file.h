#pragma once

#include <filesystem>
#include <functional>

#include "base/descriptor.h"
#include "comm/control/message.h"

namespace meshwright {

// An open file of the user's, which stays readable when it is renamed or removed.
class UserFile {
 public:
  static constexpr const char* kChangedWhileLoading = " has been written to while it was being loaded";

  // Throws with the system's reason.
  explicit UserFile(const std::filesystem::path& path);
  // Throws unless it is the very file that another process has described.
  UserFile(Descriptor opened, const wire::FileIdentityT& expected);

  // As it was when it was opened.
  const wire::FileIdentityT& identity() const { return identity_; }
  const Descriptor& descriptor() const { return descriptor_; }
  // It has been written to since.
  bool has_changed() const;
  void require_unchanged() const;

 private:
  Descriptor descriptor_;
  wire::FileIdentityT identity_;
};

// Of the whole file, in hexadecimal. `on_part` hears of each stretch before it is read.
std::string sha256_of(const Descriptor& file, const std::function<void(int64_t offset, int64_t bytes)>& on_part);

}  // namespace meshwright
