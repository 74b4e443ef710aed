#pragma once

#include "client/dispatch/script_times.h"
#include "shim/recorder/device/python.h"

namespace meshwright {

inline ScriptTimes::Line line_at(const Site& site) { return {site.script.file, site.script.number}; }

// Charges the time for which it lives to a cause, at the script's present line. Make it outside the recorder's lock.
class Spell {
 public:
  explicit Spell(ScriptTimes::Cause cause) : cause_(cause), line_(line_at(current_site())) {
    ScriptTimes::of_process().reach(line_);
  }
  Spell(const Spell&) = delete;
  Spell& operator=(const Spell&) = delete;
  ~Spell() { ScriptTimes::of_process().charge(cause_, line_); }

 private:
  ScriptTimes::Cause cause_;
  ScriptTimes::Line line_;
};

}  // namespace meshwright
