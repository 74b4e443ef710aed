#pragma once

#include "autoparallel/rule_builder.h"

// The rules that no einsum string can spell, because their factors follow from shapes or arguments.
namespace meshwright {

void reshape_rule(RuleBuilder& builder);
void permute_rule(RuleBuilder& builder);
void cat_rule(RuleBuilder& builder);
void index_rule(RuleBuilder& builder);
void index_put_rule(RuleBuilder& builder);
void index_select_rule(RuleBuilder& builder);
void index_add_rule(RuleBuilder& builder);

}  // namespace meshwright
