# The R peers of benchmarks/likelihoods.py: Rscript peers.R METHOD FOLDER
# FOLDER has x.csv (samples in rows) and labels.csv (study, case). The result goes to out.csv, and CPU seconds to stdout.
arguments <- commandArgs(trailingOnly = TRUE)
method <- arguments[1]
path <- function(name) file.path(arguments[2], name)
x <- t(as.matrix(read.csv(path("x.csv"))))
labels <- read.csv(path("labels.csv"))
suppressMessages(for (name in if (method == "psych") "psych" else c("edgeR", "sva")) library(name, character.only = TRUE))

voom_tests <- function(design) {
  fit <- eBayes(lmFit(voom(calcNormFactors(DGEList(x)), design), design))
  p.adjust(fit$p.value[, "case"], "BH")
}
design <- function() model.matrix(~ factor(study) + case, labels)
methods <- list(
  voom = function() voom_tests(design()),
  sva = function() {
    logged <- voom(calcNormFactors(DGEList(x)), design())$E
    voom_tests(cbind(design(), sva(logged, design(), design()[, colnames(design()) != "case"])$sv))
  },
  # Total counts are the depths, since TMM fails among many zeros.
  edgeR = function() {
    fit <- glmFit(estimateDisp(DGEList(x), design()), design())
    p.adjust(glmLRT(fit, "case")$table$PValue, "BH")
  },
  ComBat_seq = function() t(ComBat_seq(x, labels$study, labels$case)),
  psych = function() unclass(fa(t(x), 4, rotate = "Promax", cor = "poly")$loadings)
)
invisible(capture.output(used <- system.time(result <- methods[[method]]())))
write.csv(result, path("out.csv"), row.names = FALSE)
cat(used[["user.self"]] + used[["sys.self"]])
