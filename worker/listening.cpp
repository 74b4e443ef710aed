#include "worker/listening.h"

#include <ifaddrs.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <memory>
#include <vector>

namespace meshwright {
namespace {

std::string only_interface;  // Set before any library has threads.

int bind_as_given(int socket, const void* address, socklen_t size) {
  return static_cast<int>(syscall(SYS_bind, socket, address, size));
}

template <class Address>
std::vector<Address> own_addresses(sa_family_t family) {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) return {};
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, freeifaddrs);
  std::vector<Address> found;
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    if (entry->ifa_addr != nullptr && entry->ifa_addr->sa_family == family && entry->ifa_name == only_interface)
      found.push_back(*reinterpret_cast<const Address*>(entry->ifa_addr));
  }
  return found;
}

// Peers may dial any of an interface's addresses, so where it has several, the socket is tied to the device instead.
template <class Address>
int bind_to_interface(int socket, const Address& wildcard, sa_family_t family, in_port_t Address::*port) {
  std::vector<Address> own = own_addresses<Address>(family);
  if (own.size() == 1 || (!own.empty() && only_interface == "lo")) {
    own[0].*port = wildcard.*port;
    return bind_as_given(socket, own.data(), sizeof(Address));
  }
  const auto length = static_cast<socklen_t>(only_interface.size());
  if (setsockopt(socket, SOL_SOCKET, SO_BINDTODEVICE, only_interface.c_str(), length) != 0) return -1;
  return bind_as_given(socket, &wildcard, sizeof wildcard);
}

}  // namespace

void listen_only_on(const std::string& interface) { only_interface = interface; }

}  // namespace meshwright

// A program's own definition comes before the C library's, for all the libraries that it loads.
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
extern "C" [[gnu::visibility("default")]] int bind(int socket, const sockaddr* address, socklen_t size) noexcept {
  using namespace meshwright;
  const sa_family_t family = only_interface.empty() || address == nullptr ? AF_UNSPEC : address->sa_family;
  const auto* four = reinterpret_cast<const sockaddr_in*>(address);
  const auto* six = reinterpret_cast<const sockaddr_in6*>(address);
  if (family == AF_INET && four->sin_addr.s_addr == INADDR_ANY)
    return bind_to_interface(socket, *four, family, &sockaddr_in::sin_port);
  if (family == AF_INET6 && IN6_IS_ADDR_UNSPECIFIED(&six->sin6_addr))
    return bind_to_interface(socket, *six, family, &sockaddr_in6::sin6_port);
  return bind_as_given(socket, address, size);
}
