#include "daemon/job_planner.h"

#include "comm/control/message_parts.h"

namespace meshwright {

void JobPlanner::use_hardware(const Hardware& hardware) {
  if (service_) return;
  service_ = std::make_shared<PlanningService>(hardware, options_, outlets_.worker ? way_to_worker() : nullptr);
  if (first_request_) plan(*std::exchange(first_request_, std::nullopt));
}

void JobPlanner::ask(Message request) {
  wanted_ = true;
  if (!service_) {  // The script now waits, so the measurements have the machine to themselves.
    serial_ = request.envelope.serial;
    wire::NeedHardwareT need;
    if (const auto* first = request.as<wire::PlanRequestT>()) need.math = to_wire(from_wire(first->math));
    first_request_ = std::move(request);
    return outlets_.launcher(Message(std::move(need)));
  }
  if (std::exchange(serial_, request.envelope.serial) == request.envelope.serial) return deliver();
  plan(std::move(request));
}

void JobPlanner::plan(Message request) {
  answer_.reset();
  outlets_.launcher(Message(wire::PlanningT()));
  thread_.post([planner = weak_from_this(), service = service_, loop = &loop_, asked = std::move(request)] {
    std::function<void(JobPlanner&)> conclude;
    try {
      if (planner.expired()) return;
      conclude = [answer = std::make_shared<PlanningService::Answer>(service->answer(asked))](JobPlanner& self) {
        for (Message& facts : answer->for_launcher) self.outlets_.launcher(std::move(facts));
        wire::PlanningT over;
        over.done = true;
        self.outlets_.launcher(Message(over));
        self.answer_ = answer;
        self.deliver();
      };
    } catch (const std::future_error&) {
      return;  // The job has ended meanwhile, or has another planner.
    } catch (const std::exception& error) {
      conclude = [text = concat("planning failed: ", error.what())](JobPlanner& self) {
        self.outlets_.launcher(Message(failure_of(text)));
      };
    }
    loop->post([planner, conclude] {
      if (const auto self = planner.lock()) conclude(*self);
    });
  });
}

// Plans go by way of the script, which gives them to new workers too.
void JobPlanner::deliver() {
  if (!answer_ || !std::exchange(wanted_, false)) return;
  for (const Message& load : answer_->loads) outlets_.script(load);
  outlets_.script(answer_->for_script);
}

PlanningService::AskWorker JobPlanner::way_to_worker() {
  return [planner = weak_from_this(), loop = &loop_](Message order) {
    auto promise = std::make_shared<std::promise<wire::ScratchMeasuredT>>();
    std::future<wire::ScratchMeasuredT> answer = promise->get_future();
    loop->post([planner, promise = std::move(promise), order = std::move(order)] {
      const auto self = planner.lock();
      if (!self) return;
      self->measured_ = promise;
      self->outlets_.worker(self->measuring_order_.emplace(order));
    });
    // A daemon that is ending may never run what has been posted.
    while (answer.wait_for(std::chrono::milliseconds(100)) != std::future_status::ready) {
      if (planner.expired()) throw std::future_error(std::future_errc::broken_promise);
    }
    return answer.get();
  };
}

void JobPlanner::take(const wire::ScratchMeasuredT& measured) {
  measuring_order_.reset();
  if (measured_) std::exchange(measured_, nullptr)->set_value(measured);
}

void JobPlanner::note_new_workers() {
  wanted_ = false;
  if (measuring_order_) outlets_.worker(*measuring_order_);
}

}  // namespace meshwright
