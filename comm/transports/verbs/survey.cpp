#include "comm/transports/verbs/survey.h"

#include <net/if.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <map>

namespace meshwright::verbs {
namespace {

class DeviceList {
 public:
  DeviceList() : list_(ibv_get_device_list(&count_)) {
    // ENOSYS is a kernel without RDMA, which has no devices.
    if (!list_ && errno != ENOSYS) fail("it lacks RDMA: its devices cannot be listed: ", std::strerror(errno));
  }

  std::span<ibv_device*> devices() const { return {list_.get(), list_ ? static_cast<size_t>(count_) : 0}; }

 private:
  int count_ = 0;
  Handle<ibv_device*> list_;
};

// The code of a wire's speed grows with that speed, but the codes of the numbers of wires are in no order.
int speed_of(const ibv_port_attr& port) {
  const std::map<int, int> wires = {{1, 1}, {2, 4}, {4, 8}, {8, 12}, {16, 2}};
  const auto width = wires.find(port.active_width);
  return port.active_speed * (width == wires.end() ? 1 : width->second);
}

// InfiniBand's GIDs name no network interface. One for IP over InfiniBand shares the adapter's folder in sysfs.
bool carries_interface(const ibv_device& device, int port, const std::string& interface) {
  std::ifstream file(concat(device.ibdev_path, "/device/net/", interface, "/dev_port"));
  int from_zero = 0;
  return file >> from_zero && from_zero + 1 == port;
}

GidType type_of(const ibv_gid_entry& entry) {
  if (entry.gid_type == IBV_GID_TYPE_IB) return GidType::kInfiniBand;
  return entry.gid_type == IBV_GID_TYPE_ROCE_V2 ? GidType::kRoce2 : GidType::kRoce1;
}

void add_gids(ibv_context& context, size_t most, const std::string& interface, std::vector<Port>& ports) {
  if (most == 0) return;
  std::vector<ibv_gid_entry> entries(most);
  const ssize_t count = ibv_query_gid_table(&context, entries.data(), entries.size(), 0);
  if (count < 0) check_verb(static_cast<int>(-count), "read the GID table");
  entries.resize(count);
  const unsigned wanted = interface.empty() ? 0 : if_nametoindex(interface.c_str());
  for (const ibv_gid_entry& entry : entries) {
    Port& port = ports.at(entry.port_num - 1);
    GidEntry& added = port.gids.emplace_back(GidEntry{static_cast<int>(entry.gid_index), {}, type_of(entry)});
    std::ranges::copy(entry.gid.raw, added.gid.begin());
    if (wanted == 0) continue;
    added.on_interface = added.type == GidType::kInfiniBand ? carries_interface(*context.device, port.number, interface)
                                                            : entry.ndev_ifindex == wanted;
  }
}

Handle<ibv_context> open_listed(ibv_device& device) {
  Handle<ibv_context> context(ibv_open_device(&device));
  if (!context) fail("RDMA could not open the device: ", std::strerror(errno));
  return context;
}

std::vector<Port> ports_of(ibv_device& device, const std::string& interface) {
  // iWARP connects only through rdma_cm, and EFA and usNIC have no reliable connections.
  require(device.transport_type == IBV_TRANSPORT_IB, "it is neither InfiniBand nor RoCE");
  const Handle<ibv_context> context = open_listed(device);
  ibv_device_attr facts{};
  check_verb(ibv_query_device(context.get(), &facts), "query the device");
  std::vector<Port> ports;
  size_t most_gids = 0;
  for (int number = 1; number <= facts.phys_port_cnt; ++number) {
    ibv_port_attr found{};
    check_verb(ibv_query_port(context.get(), number, &found), "query a port");
    Port& port = ports.emplace_back(Port{device.name, number});
    if (found.state != IBV_PORT_ACTIVE) {
      port.trouble = concat(device.name, " port ", number, " is not active (", ibv_port_state_str(found.state), ")");
    }
    port.lid = found.lid;
    port.needs_global_route = (found.flags & IBV_QPF_GRH_REQUIRED) != 0;
    port.mtu = 128 << found.active_mtu;
    port.largest_message = found.max_msg_sz;
    port.speed = speed_of(found);
    most_gids += found.gid_tbl_len;
  }
  add_gids(*context, most_gids, interface, ports);
  return ports;
}

}  // namespace

std::vector<Port> survey_ports(const std::string& interface) {
  std::vector<Port> ports;
  const DeviceList list;
  for (ibv_device* device : list.devices()) {
    try {
      for (Port& port : ports_of(*device, interface)) ports.push_back(std::move(port));
    } catch (const Error& error) {  // Another device may serve.
      ports.push_back({.device = device->name, .trouble = concat(device->name, ": ", error.what())});
    }
  }
  return ports;
}

Handle<ibv_context> open_device(const std::string& name) {
  const DeviceList list;
  for (ibv_device* device : list.devices()) {
    if (device->name == name) return open_listed(*device);
  }
  fail("it lacks RDMA: the device ", name, " has gone");
}

}  // namespace meshwright::verbs
