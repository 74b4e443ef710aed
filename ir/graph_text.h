#pragma once

#include "ir/graph.h"
#include "ir/text.h"

namespace meshwright {

// docs/internals/text-forms.md explains it. Values that nothing defines are left out.
std::string to_text(const Graph& graph);
// Throws unless the text is a valid graph.
Graph parse_graph(std::string_view text);

// %3, or _ for none.
void write_id(TextWriter& out, ValueId id);
ValueId read_id(TextReader& in);

// An op's line but for the types of its results, which `describe` adds for each.
void write_op(TextWriter& out, const Op& op, const std::function<void(ValueId)>& describe);
Op read_op(TextReader& in, const std::function<void(ValueId)>& describe);

template <class T>
T& item_at(std::vector<T>& items, ValueId id) {
  if (id >= std::ssize(items)) items.resize(id + 1);
  return items[id];
}

}  // namespace meshwright
