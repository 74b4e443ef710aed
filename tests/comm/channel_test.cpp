#include "comm/control/channel.h"

#include <fstream>

#include "comm/control/dialing.h"
#include "tests/support.h"

namespace meshwright {
namespace {

using testing::HasSubstr;

constexpr std::chrono::seconds kLimit{20};

class Tls : public testing::Test {
 protected:
  std::string dial(const Endpoint& endpoint, const Secret& key) {
    std::optional<std::string> outcome;
    connect(loop, endpoint, key, [&](std::shared_ptr<Channel> channel, const Refusal& refusal) {
      client = std::move(channel);
      outcome = refusal.text;
    });
    loop.run_until([&] { return outcome.has_value(); }, kLimit);
    return outcome.value_or("no outcome");
  }

  EventLoop loop;
  Secret secret{{1, 2, 3}};
  std::shared_ptr<Channel> client;
  std::shared_ptr<Channel> server;
  Listener listener{
      loop, {"127.0.0.1", 0}, secret, [this](auto channel) { server = std::move(channel); }, [](auto&) {}};
};

TEST_F(Tls, MessagesArriveWholeAndInOrderAndThenTheClose) {
  ASSERT_EQ(dial(listener.endpoint(), secret), "");
  ASSERT_TRUE(loop.run_until([&] { return server != nullptr; }, kLimit));
  std::vector<Message> received;
  bool closed = false;
  server->start([&](Message message) { received.push_back(std::move(message)); }, [&](auto&) { closed = true; });
  Bytes large(3'000'001);
  for (size_t i = 0; i < large.size(); ++i) large[i] = static_cast<std::byte>(i % 251);
  client->send(Message(wire::PieceT(), 4, Blob::of(large)));
  client->send(Message(failure_of("second")));

  ASSERT_TRUE(loop.run_until([&] { return received.size() == 2; }, kLimit));
  EXPECT_EQ(received[0].rank(), 4);
  EXPECT_TRUE(std::ranges::equal(received[0].payload.bytes, large));
  EXPECT_EQ(received[1].as<wire::FailureT>()->text, "second");
  client->close();
  EXPECT_TRUE(loop.run_until([&] { return closed; }, kLimit));
}

TEST_F(Tls, AWrongSecretIsNamedAndNeverAccepted) {
  EXPECT_THAT(dial(listener.endpoint(), Secret{{9}}), HasSubstr("wrong secret"));
  EXPECT_EQ(server, nullptr);
}

TEST_F(Tls, AJobsKeyOpensOnlyThatJobAndOnlyWhileItIsAdmitted) {
  const Secret key = Secret::random("abc");
  Subscription admission = listener.admit(key);
  EXPECT_THAT(dial(listener.endpoint(), Secret{key.key}), HasSubstr("wrong secret"));
  ASSERT_EQ(dial(listener.endpoint(), key), "");
  ASSERT_TRUE(loop.run_until([&] { return server != nullptr; }, kLimit));
  EXPECT_EQ(server->job(), "abc");
  admission.reset();
  EXPECT_NE(dial(listener.endpoint(), key), "");
}

TEST_F(Tls, MoreConnectionsThanAListenerGreetsAtOnceAllSucceed) {
  std::vector<std::string> refusals;
  auto note = [&](const std::shared_ptr<Channel>&, const Refusal& refusal) { refusals.push_back(refusal.text); };
  const std::vector dials(Listener::kMostHandshakes + 1, Dial{listener.endpoint(), secret, note});
  connect_all(loop, dials);
  ASSERT_TRUE(loop.run_until([&] { return refusals.size() == dials.size(); }, kLimit));
  EXPECT_THAT(refusals, testing::Each(""));
}

TEST_F(Tls, ATakenPortIsNamed) {
  EXPECT_THAT([&] { Listener(loop, listener.endpoint(), secret, nullptr, nullptr); },
              fails_with(concat("cannot listen on ", listener.endpoint(), ": Address already in use")));
}

TEST(Frame, SizesOverTheLimitsAreRefusedBeforeAnythingIsAllocated) {
  EXPECT_THAT([] { decode_header({kLargestEnvelope + 1, 0}); }, fails_with("over the limits of 256 MiB and 256 GiB"));
  EXPECT_THAT([] { decode_header({8, kLargestPayload + 1}); }, fails_with("over the limits"));
}

TEST(Endpoint, ReadsHostsPortsAndIpv6) {
  EXPECT_EQ(Endpoint::parse("a"), (Endpoint{"a", kDefaultPort}));
  EXPECT_EQ(Endpoint::parse("node-1.lan:80"), (Endpoint{"node-1.lan", 80}));
  EXPECT_EQ(concat(Endpoint::parse("[::1]:9")), "[::1]:9");
  EXPECT_THAT([] { Endpoint::parse("a:70000"); }, fails_with("up to 65535"));
  EXPECT_THAT([] { Endpoint::parse(":80"); }, fails_with("is not HOST"));
}

TEST(Secret, LineEndsDoNotChangeItAndAShortOneIsRefused) {
  const std::filesystem::path file = testing::TempDir() + random_hex(8);
  auto read = [&](const std::string& text) {
    std::ofstream(file) << text;
    return Secret::read(file).key;
  };
  EXPECT_EQ(read("0123456789abcdef"), read("0123456789abcdef\r\n"));
  EXPECT_NE(read("0123456789abcdef"), read("0123456789abcdeg"));
  EXPECT_THAT([&] { read("short"); }, fails_with("needs at least 16"));
  std::filesystem::remove(file);
}

}  // namespace
}  // namespace meshwright
