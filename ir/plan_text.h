#pragma once

#include "ir/graph_text.h"
#include "ir/plan.h"

namespace meshwright {

// docs/internals/text-forms.md explains it. Buffers that nothing uses are left out.
std::string to_text(const Plan& plan);
// It checks only the form. `verify` checks the plan.
Plan parse_plan(std::string_view text);

// The lines of a plan's text, which a draft's has too. A buffer is described where it is written. Its mesh is left out
// if it is that of the last stage so far, and its layout if it is broadcast.
class PlanWriter {
 public:
  explicit PlanWriter(const Plan& plan) : plan_(plan) {}

  void write_header();
  void write_stage(const Stage& stage);
  void write_inputs() { write_bindings("input", plan_.inputs); }
  void write_outputs() { write_bindings("output", plan_.outputs); }
  // These leave their line open.
  void write(const Compute& compute);
  void write(const Boxing& boxing);
  void write(const Wait& wait);

  TextWriter out;

 private:
  void describe(const Buffer& buffer);
  void write_bindings(std::string_view kind, const std::vector<Binding>& bindings);

  const Plan& plan_;
  Mesh mesh_;
};

class PlanReader {
 public:
  explicit PlanReader(std::string_view text) : in(text) {}

  // Unless the line is an action's.
  bool read_declaration();
  Compute read_compute();
  // Nothing if the line is of another kind.
  std::optional<Boxing> read_boxing();

  TextReader in;
  Plan plan;

 private:
  Stage& stage();
  void describe(Buffer& buffer);
  void describe(BufferId id);
};

}  // namespace meshwright
