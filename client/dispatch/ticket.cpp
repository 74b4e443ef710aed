#include "client/dispatch/ticket.h"

#include <nlohmann/json.hpp>

#include "base/error.h"

namespace meshwright {

void to_json(nlohmann::json& json, const Settings& settings) { json = nlohmann::json::parse(settings.text()); }
void from_json(const nlohmann::json& json, Settings& settings) { settings = Settings::parse(json.dump()); }
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Ticket, link, ranks, memory_bytes, gpu_name, capability, multiprocessors,
                                   shares_inputs, settings)

std::string Ticket::text() const { return nlohmann::json(*this).dump(); }

Ticket Ticket::parse(const std::string& text) try {
  return nlohmann::json::parse(text).get<Ticket>();
} catch (const nlohmann::json::exception&) {
  fail(kTicketVariable, " is malformed. Only `meshwright launch` should set it.");
}

}  // namespace meshwright
